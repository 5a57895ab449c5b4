"""A PyTorch Dataset and Sampler over results: clips with their masks, boxes and ids."""

from hvx.data.clips import Clips, collate
from hvx.data.sampler import ShuffledRuns

__all__ = ["Clips", "ShuffledRuns", "collate"]

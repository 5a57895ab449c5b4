"""Refinement as a layer, and the paper's energies as losses that need no labels.

They take a network's logits as Φ, positive inside, with shape (..., T, H, W).
"""

from hvx.nn.losses import GeometricPriorLoss, RegionLoss, TemporalConsistencyLoss
from hvx.nn.refine import Refine

__all__ = ["GeometricPriorLoss", "Refine", "RegionLoss", "TemporalConsistencyLoss"]

"""The interface of the learned and the level-set propagator."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hvx.ops import Energy, Motion
from hvx.propagation.packed_volume import PackedVolume
from hvx.settings.pipeline import PropagateSettings

# The rows of two consecutive keyframes of an interval.
type Gap = tuple[int, int]


class PropagationResult(NamedTuple):
    phi: Tensor
    evidence: Tensor  # the log odds under which `phi` evolves
    motion: Motion
    compute_uncertainties: Callable[[list[Gap]], list[float]]  # from 0 to 1 for each gap


# Computes a level set for every row of the volume from its keyframes.
type Propagator = Callable[[PackedVolume, Motion, PropagateSettings, Energy], PropagationResult]

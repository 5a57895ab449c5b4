"""The paper's global optimization as a layer."""

import torch
from torch import Tensor, nn

from hvx import ops

_LEARNED_WEIGHTS = ("width", "magnitude", "direction", "temporal", "color")
# Gradient ascent on the magnitude prior diverges once step × magnitude reaches this.
_STABILITY_LIMIT = 0.25


class Refine(nn.Module):
    """`hvx.ops.refine`, with its energy's width, its three precisions and `color` as weights.

    Call it with `phi`, (..., T, H, W), and `frames`, (..., T, 3, H, W) in [0, 1]. The weights are
    learned as logarithms, so they stay positive, and one initialized to zero stays zero.

    Args:
        rounds, iterations: as in `hvx.ops.refine`.
        energy: the initial weights, as numbers. Its `step` and `band` are fixed.

    Example:
        >>> layer = Refine()
        >>> layer(torch.randn(4, 16, 12), torch.rand(4, 3, 16, 12)).sum().backward()
        >>> layer.log_gains.grad.shape
        torch.Size([5])
    """

    def __init__(
        self,
        rounds: int = 2,
        iterations: int = 2,
        energy: ops.Energy = ops.Energy(),  # noqa: B008 (immutable)
    ) -> None:
        super().__init__()
        energy.check()
        self.rounds, self.iterations, self.initial = rounds, iterations, energy
        # Relative to the initial values, so that weight decay regularizes toward them.
        self.log_gains = nn.Parameter(torch.zeros(len(_LEARNED_WEIGHTS)))

    @property
    def energy(self) -> ops.Energy:
        """The `Energy` with the current learned weights."""
        initial = self.initial
        width, magnitude, direction, temporal = self.log_gains[:4].exp()
        return initial._replace(
            width=width * initial.width,
            magnitude=(magnitude * initial.magnitude).clamp(max=_STABILITY_LIMIT / initial.step),
            direction=direction * initial.direction,
            temporal=temporal * initial.temporal,
        )

    def forward(self, phi: Tensor, frames: Tensor) -> Tensor:
        color = self.log_gains[4].exp()
        return ops.refine(phi, frames, self.rounds, self.iterations, self.energy, color)

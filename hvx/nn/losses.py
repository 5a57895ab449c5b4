"""The three factors of Eq. 15, each as a negative logarithm."""

import torch
from torch import Tensor, nn

from hvx import ops
from hvx.ops.checks import check_at_least, check_positive, check_tensor, check_unit_range
from hvx.ops.priors import compute_inward_direction, compute_prior_weight


class _Loss(nn.Module):
    def __init__(self, reduction: str) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be mean, sum or none, not {reduction!r}")
        self.reduction = reduction

    def _reduce_losses(self, losses: Tensor) -> Tensor:
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" and losses.numel() else losses.sum()


def _promote_logits(phi: Tensor) -> Tensor:
    """Promote half precision to float32, as torch's losses do under autocast."""
    check_tensor("phi", phi, "T", "H", "W")
    return phi.to(torch.promote_types(phi.dtype, torch.float32))


def _check_frames(name: str, frames: Tensor, masks: Tensor) -> None:
    check_tensor(name, frames, *masks.shape[:-2], 3, *masks.shape[-2:])
    check_unit_range(name, frames)


class RegionLoss(_Loss):
    """−log p(x|Φ,y) of Eq. 8: the sign of Φ should agree with each pixel's color posterior.

    Each clip has one pair of color models, which are detached.

    Args:
        width: ε, of the smoothed step.
        reduction: `mean`, `sum`, or `none` for a loss at each pixel.

    Example:
        >>> frames, masks = torch.eye(4).expand(2, 3, 4, 4), torch.eye(4).expand(2, 4, 4) > 0
        >>> right, loss = 4 * masks - 2.0, RegionLoss()
        >>> bool(loss(right, frames, masks) < loss(-right, frames, masks))
        True
    """

    def __init__(self, width: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        check_positive(width=width)
        self.width = width

    def forward(
        self,
        phi: Tensor,
        frames: Tensor,
        masks: Tensor | None = None,
        key_frames: Tensor | None = None,
        ignore: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of `phi` under color models from `masks`.

        Args:
            phi: (..., T, H, W).
            frames: (..., T, 3, H, W) in [0, 1].
            masks: (..., K, h, w), bool or from 0 to 1, from which the color models are computed.
                By default they are computed from `phi`.
            key_frames: (..., K, 3, h, w), the frames that `masks` label, if not `frames`.
            ignore: bool, broadcasting to `masks`: pixels to exclude from the color models.
        """
        phi = _promote_logits(phi)
        _check_frames("frames", frames, phi)
        inside = (phi / self.width).sigmoid() if masks is None else masks
        check_tensor("masks", inside, *phi.shape[:-3], "K", "h", "w", floating=False)
        inside = inside.detach().to(phi.dtype)
        check_unit_range("masks", inside)
        bins = model_bins = ops.color_bins(frames)
        if key_frames is None:
            check_tensor("masks", inside, *phi.shape)
        else:
            _check_frames("key_frames", key_frames, inside)
            model_bins = ops.color_bins(key_frames)
        weight = None
        if ignore is not None:
            check_tensor("ignore", ignore, floating=False, batch=inside.shape)
            weight = ignore.logical_not().expand_as(inside)
        models = ops.color_models(model_bins, inside, weight=weight).sum(-3, keepdim=True)
        evidence = ops.look_up(ops.color_log_ratio(models), bins)
        return self._reduce_losses(-ops.log_likelihood(phi, evidence, self.width))


class GeometricPriorLoss(_Loss):
    """−log p(Φ) of Eq. 10 to 12: near its contour, Φ should be a distance that increases inward.

    Call it with `phi`, (..., T, H, W). As in `hvx.ops.evolve`, the inward direction and the
    uncertainty are computed from the detached Φ.

    Args:
        magnitude, direction: the precisions 1/σm² and 1/σd².
        band: the prior's weight falls to zero as |Φ| approaches this.
        reduction: `mean`, `sum`, or `none` for a loss at each pixel.

    Example:
        >>> ramp, loss = (torch.arange(24.0) - 11.5).expand(1, 8, 24), GeometricPriorLoss()
        >>> bool(loss(ramp) < loss(3 * ramp))
        True
    """

    def __init__(
        self, magnitude: float = 1.0, direction: float = 1.0, band: int = 6, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        check_at_least(0, magnitude=magnitude, direction=direction)
        check_at_least(2, band=band)
        self.magnitude, self.direction, self.band = magnitude, direction, band

    def forward(self, phi: Tensor) -> Tensor:
        phi = _promote_logits(phi)
        inward = compute_inward_direction(phi.detach().sigmoid())
        prior = ops.log_prior(phi, inward, self.magnitude, self.direction)
        return self._reduce_losses(-prior * compute_prior_weight(phi.detach(), self.band))


class TemporalConsistencyLoss(_Loss):
    """−log Ψ of Eq. 16: Φ should follow the optical flow, so a label supervises adjacent frames.

    Call it with `phi`, (..., T, H, W), and `frames`, (..., T, 3, H, W) in [0, 1]. `frames` may
    instead be a precomputed `hvx.ops.Motion`. Each pair of adjacent frames is compared in both
    directions, each with weight 0.5. The flow is detached.

    Args:
        precision: 1/σm².
        band: |Φ| is capped here, so that two saturated values produce no gradient.
        reduction: `mean`, `sum`, or `none` for a loss at each pixel.

    Example:
        >>> phi, still = torch.tensor([1.0, 1, 3]).view(3, 1, 1), torch.zeros(3, 3, 1, 1)
        >>> TemporalConsistencyLoss(reduction="none")(phi, still).flatten()
        tensor([0., 2., 2.])
    """

    def __init__(self, precision: float = 1.0, band: int = 6, reduction: str = "mean") -> None:
        super().__init__(reduction)
        check_at_least(0, precision=precision, band=band)
        self.precision, self.band = precision, band

    def forward(self, phi: Tensor, frames: Tensor | ops.Motion) -> Tensor:
        phi = _promote_logits(phi).clamp(-self.band, self.band)
        if not isinstance(frames, ops.Motion):
            _check_frames("frames", frames, phi)
            frames = ops.measure_motion(frames.detach().to(phi.dtype))
        motion = ops.Motion(frames.grey.detach(), frames.flow.detach())
        errors = (ops.registered_neighbours(phi, motion) - phi.unsqueeze(-3)).square()
        # The first frame has no predecessor, and the last no successor.
        previous = nn.functional.pad(errors[..., 1:, 0, :, :], (0, 0, 0, 0, 1, 0))
        following = nn.functional.pad(errors[..., :-1, 1, :, :], (0, 0, 0, 0, 0, 1))
        return self._reduce_losses((previous + following) * (self.precision / 2))

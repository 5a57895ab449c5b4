"""The global optimization: messages between registered level sets (Eq. 15 to 17)."""

import torch
from torch import Tensor

from hvx.ops.checks import check_tensor, promote_floats
from hvx.ops.filters import resize_images
from hvx.ops.motion import Motion, stack_neighbors
from hvx.ops.registration import register
from hvx.ops.warp import make_sampling_grid, sample_images


def make_neighbor_grids(phi: Tensor, motion: Motion, rigid: bool = False) -> Tensor:
    """Return the (..., 2T, 2, H, W) grids that register each frame's two neighbors to it."""
    flow = motion.flow
    if rigid:
        inside = resize_images(phi, (flow.shape[-2], flow.shape[-1])).sigmoid()
        pairs = flow.unflatten(-4, (-1, 2))
        flow = register(motion.grey.unsqueeze(-3), pairs, inside.unsqueeze(-3)).flatten(-5, -4)
    return make_sampling_grid(flow, (phi.shape[-2], phi.shape[-1]))


@promote_floats
def registered_neighbours(phi: Tensor, motion: Motion, rigid: bool = False) -> Tensor:
    """Return (..., T, 2, H, W): the previous and next level sets, warped to each frame.

    Args:
        phi: (..., T, H, W).
        motion: from `measure_motion`.
        rigid: register by a similarity transform, as the paper does, instead of the dense flow.

    Example:
        >>> from hvx.ops import measure_motion
        >>> still = measure_motion(torch.zeros(3, 3, 4, 4))
        >>> phi = torch.arange(3.0).view(3, 1, 1).expand(3, 4, 4)
        >>> registered_neighbours(phi, still)[1, :, 0, 0]
        tensor([0., 2.])
    """
    check_tensor("phi", phi, "T", "H", "W")
    check_tensor("motion.flow", motion.flow, *phi.shape[:-3], 2 * phi.shape[-3], 2, "h", "w")
    registered = sample_images(stack_neighbors(phi), make_neighbor_grids(phi, motion, rigid))
    return registered.unflatten(-3, (-1, 2))


@promote_floats
def temporal_messages(others: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the messages of Eq. 17 into `(pull, stiffness)`, whose force is pull − stiffness·Φ.

    Args:
        others: (..., N, H, W), the registered level sets that send a frame a message.
        precision: (..., N), 1/σm² for each; 0 disables its message.

    Example:
        >>> pull, stiffness = temporal_messages(torch.full((2, 1, 1), 3.0), torch.tensor([0.5, 0]))
        >>> pull / stiffness
        tensor([[3.]])
    """
    check_tensor("others", others, "N", "H", "W")
    check_tensor("precision", precision, others.shape[-3], batch=others.shape[:-3])
    weights = 2 * precision[..., None, None]
    pull = others[..., 0, :, :] * weights[..., 0, :, :]
    for n in range(1, others.shape[-3]):
        pull = torch.addcmul(pull, others[..., n, :, :], weights[..., n, :, :])
    return pull, weights.sum(-3)

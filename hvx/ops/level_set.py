"""Level-set evolution under pixel-wise posteriors (Eq. 7, 8, 13 and 14)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import check_at_least, check_positive, check_tensor, promote_floats
from hvx.ops.priors import compute_inward_direction, compute_prior_force, compute_prior_weight


class Energy(NamedTuple):
    """The constants of the posterior, and the step of its gradient ascent. Lengths are pixels.

    Attributes:
        width: ε, of the smoothed step H(Φ) = sigmoid(Φ/ε).
        magnitude: 1/σm² of Eq. 11, a number or (..., H, W). Stable while step·magnitude < 1/4.
        direction: 1/σd² of Eq. 12, likewise; the number 0 skips the term.
        temporal: 1/σm² of Eq. 16.
        step: the step size of gradient ascent.
        band: |Φ| is capped here, and the prior's uncertainty grows without bound towards it.
    """

    width: Tensor | float = 1.0
    magnitude: Tensor | float = 0.1
    direction: Tensor | float = 0.1
    temporal: Tensor | float = 0.1
    step: float = 1.0
    band: int = 6

    def check(self) -> None:
        """Raise if a constant is out of its range."""
        precisions = ("magnitude", "direction", "temporal")
        check_at_least(0, **{f"energy.{name}": getattr(self, name) for name in precisions})
        check_at_least(2, **{"energy.band": self.band})
        check_positive(**{"energy.width": self.width, "energy.step": self.step})


@promote_floats
def log_likelihood(phi: Tensor, evidence: Tensor, width: Tensor | float = 1.0) -> Tensor:
    """Return each pixel's log(H(Φ)·Pf + (1 − H(Φ))·Pb) of Eq. 8, with Pf + Pb normalized to 1.

    Args:
        phi: (..., H, W).
        evidence: (..., H, W), log(Pf / Pb).
        width: ε.

    Example:
        >>> log_likelihood(torch.zeros(1, 1), torch.ones(1, 1)).exp()
        tensor([[0.5000]])
    """
    check_tensor("phi", phi, "H", "W")
    check_tensor("evidence", evidence, *phi.shape[-2:], batch=phi.shape[:-2])
    check_positive(width=width)
    scaled_phi = phi / width
    return F.softplus(scaled_phi + evidence) - F.softplus(scaled_phi) - F.softplus(evidence)


def compute_region_force(phi: Tensor, evidence: Tensor, width: Tensor | float) -> Tensor:
    """Return δ(Φ)·(Pf − Pb) / p(x|Φ,y) of Eq. 14, which for a logistic H is two sigmoids."""
    scaled_phi = phi / width
    return ((scaled_phi + evidence).sigmoid() - scaled_phi.sigmoid()) / width


@promote_floats
def evolve(
    phi: Tensor,
    evidence: Tensor,
    iterations: int = 5,
    energy: Energy = Energy(),  # noqa: B008 (immutable)
    message: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Maximize the posterior of Eq. 13. α and the uncertainties come from the initial Φ.

    Args:
        phi: (..., H, W), positive inside.
        evidence: (..., H, W), log(Pf / Pb).
        iterations: steps of gradient ascent.
        energy: the posterior's constants and the step size.
        message: from `temporal_messages`, held fixed while Φ evolves.

    Example:
        >>> phi = (3.5 - torch.arange(12.0)).expand(4, 12)
        >>> evidence = torch.where(torch.arange(12) < 5, 4.0, -4.0).expand(4, 12)
        >>> int((evolve(phi, evidence)[0] > 0).sum())
        5
    """
    check_tensor("phi", phi, "H", "W")
    check_tensor("evidence", evidence, *phi.shape[-2:], batch=phi.shape[:-2])
    check_at_least(0, iterations=iterations)
    energy.check()
    phi, evidence = torch.broadcast_tensors(phi, evidence)
    if not iterations:
        return phi.clone()
    weight = compute_prior_weight(phi, energy.band)
    magnitude, direction = weight * energy.magnitude, weight * energy.direction
    skip_direction = not isinstance(energy.direction, Tensor) and energy.direction == 0
    inward = None if skip_direction else compute_inward_direction((phi / energy.width).sigmoid())
    if message is not None:
        pull, stiffness = message
        offset, damping = energy.step * pull, 1 / (1 + energy.step * stiffness)
    for _ in range(iterations):
        force = compute_prior_force(phi, inward, magnitude, direction)
        force.add_(compute_region_force(phi, evidence, energy.width))
        phi = torch.add(phi, force, alpha=energy.step)
        if message is not None:
            # Eq. 17 is linear in Φ, so an implicit step is stable for any stiffness.
            phi = (phi + offset) * damping
    return phi.clamp(-energy.band, energy.band)

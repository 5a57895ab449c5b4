"""Compare each analytic gradient with autograd on the paper's energy."""

import math

import pytest
import torch
from fixtures import assert_close, make_noise, on_devices

from hvx import ops
from hvx.ops.level_set import compute_region_force
from hvx.ops.priors import compute_prior_force

pytestmark = on_devices

SHAPE = (2, 9, 11)
# The only deviation from the paper: |∇Φ| is smoothed, because it has no derivative at zero.
GRADIENT_EPSILON = 0.01


def compute_likelihood(phi, pf, pb, width):
    """Eq. 8."""
    step = 1 / (1 + torch.exp(-phi / width))
    return step * pf + (1 - step) * pb


def compute_spatial_gradient(phi):
    dx = torch.diff(phi, dim=-1, append=phi[..., -1:])
    dy = torch.diff(phi, dim=-2, append=phi[..., -1:, :])
    return torch.stack([dx, dy], -3), torch.sqrt(dx**2 + dy**2 + GRADIENT_EPSILON)


def evaluate_gaussian(error, sigma):
    return torch.exp(-(error**2) / (2 * sigma**2)) / (sigma * math.sqrt(2 * math.pi))


def compute_magnitude_prior(phi, sigma):
    """Eq. 11."""
    return evaluate_gaussian(compute_spatial_gradient(phi)[1] - 1, sigma)


def compute_direction_prior(phi, alpha, sigma):
    """Eq. 12."""
    slope, length = compute_spatial_gradient(phi)
    return evaluate_gaussian((alpha * slope).sum(-3) / length - 1, sigma)


def compute_psi(phi, other, sigma):
    """Eq. 16."""
    return torch.exp(-((phi - other) ** 2) / sigma**2)


def compute_log_gradient(probability, phi):
    phi = phi.detach().requires_grad_()
    return torch.autograd.grad(probability(phi).log().sum(), phi)[0]


def make_fields(device, count):
    return make_noise(0, count, *SHAPE).to(device)


@pytest.mark.parametrize("width", [0.5, 1.0, 2.5])
def test_region_force_is_the_gradient_of_eq_8(device, width):
    phi, pf, pb = make_fields(device, 3)
    phi, pf, pb = 3 * phi, pf.exp(), pb.exp()
    evidence = (pf / pb).log()
    expected = compute_log_gradient(lambda phi: compute_likelihood(phi, pf, pb, width), phi)
    assert_close(compute_region_force(phi, evidence, width), expected)
    scaled = compute_likelihood(phi, pf, pb, width) / (pf + pb)
    assert_close(ops.log_likelihood(phi, evidence, width), scaled.log(), 1e-7)


@pytest.mark.parametrize("per_pixel", [False, True])
def test_prior_forces_are_the_gradients_of_eq_11_and_12(device, per_pixel):
    phi, angle, first, second = make_fields(device, 4)
    alpha = torch.stack([angle.cos(), angle.sin()], -3)
    sigma_m, sigma_d = (0.5 + first.abs(), 0.5 + second.abs()) if per_pixel else (1.5, 0.7)
    magnitude_force = compute_log_gradient(lambda phi: compute_magnitude_prior(phi, sigma_m), phi)
    direction_force = compute_log_gradient(
        lambda phi: compute_direction_prior(phi, alpha, sigma_d), phi
    )
    magnitude, direction = sigma_m**-2, sigma_d**-2
    assert_close(compute_prior_force(phi, None, magnitude, 0.0), magnitude_force)
    assert_close(compute_prior_force(phi, alpha, 0.0, direction), direction_force)
    assert_close(
        compute_prior_force(phi, alpha, magnitude, direction), magnitude_force + direction_force
    )

    prior = compute_magnitude_prior(phi, sigma_m) * compute_direction_prior(phi, alpha, sigma_d)
    constant = 2 * math.pi * sigma_m * sigma_d
    assert_close(ops.log_prior(phi, alpha, magnitude, direction), (prior * constant).log())


def test_messages_are_the_gradient_of_eq_16(device):
    phi, previous, following = make_fields(device, 3)
    expected = compute_log_gradient(
        lambda phi: compute_psi(phi, previous, 2.0) * compute_psi(phi, following, 3.0), phi
    )
    precision = phi.new_tensor([2.0, 3.0]) ** -2
    pull, stiffness = ops.temporal_messages(torch.stack([previous, following], -3), precision)
    assert_close(pull - stiffness * phi, expected)


def make_evolution_inputs(device):
    phi, evidence, previous, following, first, second = make_fields(device, 6)
    sigmas = 2 + first.abs(), 2 + second.abs()
    energy = ops.Energy(1.5, sigmas[0] ** -2, sigmas[1] ** -2, step=0.7, band=12)
    # The uncertainty grows from the contour to the edge of the band.
    sigma_m, sigma_d = (sigma / (1 - phi.abs() / (energy.band - 1)).sqrt() for sigma in sigmas)
    alpha = ops.inward_direction((phi / energy.width).sigmoid())

    def compute_posterior(phi):
        """Eq. 13, with the prior added rather than subtracted."""
        region = compute_likelihood(phi, evidence.exp(), 1, energy.width)
        return (
            region
            * compute_magnitude_prior(phi, sigma_m)
            * compute_direction_prior(phi, alpha, sigma_d)
        )

    return phi, evidence, energy, compute_posterior, (previous, following)


def test_evolve_is_gradient_ascent_on_eq_13(device):
    start, evidence, energy, compute_posterior, _ = make_evolution_inputs(device)
    phi = start
    for _ in range(4):
        phi = phi + energy.step * compute_log_gradient(compute_posterior, phi)
    assert_close(ops.evolve(start, evidence, 4, energy), phi)
    assert compute_posterior(phi).log().sum() > compute_posterior(start).log().sum()


def test_evolve_with_messages_steps_eq_17_implicitly(device):
    start, evidence, energy, compute_posterior, (previous, following) = make_evolution_inputs(
        device
    )
    message = ops.temporal_messages(
        torch.stack([previous, following], -3), start.new_full((2,), 0.25)
    )
    phi = ops.evolve(start, evidence, 1, energy, message)
    temporal = compute_log_gradient(
        lambda phi: compute_psi(phi, previous, 2.0) * compute_psi(phi, following, 2.0), phi
    )
    assert_close(
        phi - start, energy.step * (compute_log_gradient(compute_posterior, start) + temporal)
    )

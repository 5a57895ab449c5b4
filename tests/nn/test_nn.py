"""Test the equations, gradients and numerical stability of `hvx.nn`."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode

from hvx import ops
from hvx.nn import GeometricPriorLoss, Refine, RegionLoss, TemporalConsistencyLoss

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
MODULES = [RegionLoss, GeometricPriorLoss, TemporalConsistencyLoss, Refine]
all_modules = pytest.mark.parametrize("module_class", MODULES)


def make_panning_clip(length=4):
    """Return a red square on a textured blue background, both moving two pixels per frame."""
    texture = torch.rand(3, 8, 12, generator=torch.Generator().manual_seed(0))
    texture = ops.resample(texture, torch.tensor([0.0, 0, 12, 8]), (32, 48))
    mask = torch.zeros(32, 48, dtype=torch.bool)
    mask[8:24, 10:24] = True
    image = (texture + torch.stack([mask, mask & False, ~mask])) / 2
    return (
        torch.stack([tensor.roll(2 * t, -1) for t in range(length)]) for tensor in (image, mask)
    )


def make_random_inputs(*batch, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    phi = 2 * torch.randn(*batch, 3, 8, 10, generator=generator)
    frames = torch.rand(*batch, 3, 3, 8, 10, generator=generator)
    return phi.to(device, dtype).requires_grad_(), frames.to(device, dtype)


def call_module(module, phi, frames):
    is_prior = isinstance(getattr(module, "_orig_mod", module), GeometricPriorLoss)
    return module(phi) if is_prior else module(phi, frames)


def minimize_loss(loss, phi, steps=20):
    phi = phi.clone().requires_grad_()
    optimizer = torch.optim.Adam([phi], 0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(phi).backward()
        optimizer.step()
    return phi.detach()


def test_region_loss_matches_eq_8():
    phi, frames = make_random_inputs()
    bins, masks = ops.color_bins(frames), frames[:, 0] > 0.5
    ratio = ops.color_log_ratio(ops.color_models(bins, masks.float()).sum(0))[bins].exp()
    step = (phi / 2).sigmoid()
    expected = -((step * ratio + 1 - step) / (ratio + 1)).log()
    torch.testing.assert_close(RegionLoss(2, "none")(phi, frames, masks), expected)
    torch.testing.assert_close(RegionLoss(2, "sum")(phi, frames, masks), expected.sum())
    torch.testing.assert_close(RegionLoss(2)(phi, frames, masks), expected.mean())


def test_region_loss_generalizes_one_label_and_excludes_ignored_pixels():
    frames, masks = make_panning_clip()
    loss, blank = RegionLoss(), torch.zeros(masks.shape)
    assert (minimize_loss(lambda phi: loss(phi, frames, masks[:1], frames[:1]), blank) > 0).equal(
        masks
    )

    unlabeled = torch.tensor([False, True, True, True]).view(4, 1, 1)
    inverted, phi = masks ^ unlabeled, ops.signed_distance(masks)
    expected = loss(phi, frames, masks[:1], frames[:1])
    torch.testing.assert_close(loss(phi, frames, inverted, ignore=unlabeled), expected)
    assert loss(phi, frames, inverted) > 2 * expected


def test_prior_loss_gradient_matches_evolve_step():
    phi, _ = make_random_inputs()
    (gradient,) = torch.autograd.grad(GeometricPriorLoss(0.02, 0.03, reduction="sum")(phi), phi)
    evolved = ops.evolve(phi, torch.zeros_like(phi), 1, ops.Energy(1.0, 0.02, 0.03, step=1.0))
    torch.testing.assert_close((phi - gradient).clamp(-6, 6), evolved)


def test_temporal_loss_matches_eq_16_after_registration():
    phi, frames = make_random_inputs()
    static_loss = TemporalConsistencyLoss(0.7, band=99, reduction="sum")(
        phi, frames[:1].expand_as(frames)
    )
    torch.testing.assert_close(static_loss, 0.7 * phi.diff(dim=0).square().sum(), rtol=1e-4, atol=0)

    frames, masks = make_panning_clip()
    loss, moving = TemporalConsistencyLoss(), ops.signed_distance(masks)
    assert loss(moving, frames) < loss(moving[:1].expand_as(moving), frames) / 20
    assert loss(moving, ops.measure_motion(frames)) == loss(moving, frames)
    assert loss(moving[:1], frames[:1]) == 0


def test_refine_layer_initially_matches_op_and_trains():
    frames, masks = make_panning_clip()
    rough, layer = ops.signed_distance(masks.roll(2, -2)), Refine()
    torch.testing.assert_close(layer(rough, frames), ops.refine(rough, frames))
    optimizer, losses = torch.optim.Adam(layer.parameters(), 0.2), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(torch.nn.BCEWithLogitsLoss()(layer(rough, frames), masks.float()))
        losses[-1].backward()
        optimizer.step()
    assert layer.log_gains.all()
    assert losses[-1] < losses[1] < losses[0]
    loaded = Refine()
    loaded.load_state_dict(copy.deepcopy(layer).state_dict())
    assert loaded(rough, frames).equal(layer(rough, frames))


@pytest.mark.parametrize("gain", [-6.0, 6.0])
def test_refine_stays_finite_for_extreme_weights(gain):
    layer = Refine()
    torch.nn.init.constant_(layer.log_gains, gain)
    refined = layer(*make_random_inputs())
    refined.sum().backward()
    assert refined.isfinite().all()
    assert layer.log_gains.grad.isfinite().all()


@all_modules
def test_batched_result_matches_unbatched(module_class):
    module = module_class() if module_class is Refine else module_class(reduction="none")
    phi, frames = make_random_inputs(2, 1)
    unbatched = [call_module(module, phi[n, 0], frames[n, 0]) for n in range(2)]
    torch.testing.assert_close(call_module(module, phi, frames)[:, 0], torch.stack(unbatched))
    assert call_module(module_class(), *make_random_inputs(0)).sum() == 0


@all_modules
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("logit", [-1e4, 0, 1e4])
def test_half_precision_logits_give_finite_results(module_class, device, logit):
    phi, frames = make_random_inputs(2, device=device)
    with torch.autocast(device, torch.bfloat16):
        result = call_module(module_class().to(device), (phi + logit).bfloat16(), frames)
    result.sum().backward()
    assert result.dtype == (torch.bfloat16 if module_class is Refine else torch.float32)
    assert result.isfinite().all()
    assert phi.grad.isfinite().all()


@all_modules
def test_module_compiles_with_fullgraph_and_makes_no_host_transfer(module_class):
    phi, frames = make_random_inputs(2)
    compiled = torch.compile(module_class(), fullgraph=True, backend="eager")
    torch.testing.assert_close(
        call_module(compiled, phi, frames), call_module(module_class(), phi, frames)
    )
    with FakeTensorMode(), torch.no_grad():
        with torch.device("cuda"):
            module, fakes = module_class(), (torch.empty(phi.shape), torch.empty(frames.shape))
        assert call_module(module, *fakes).is_cuda


def test_errors_name_invalid_argument():
    phi, frames = make_random_inputs()
    calls = {
        "reduction": lambda: RegionLoss(reduction="average"),
        "phi": lambda: GeometricPriorLoss()(phi[0]),
        "band": lambda: GeometricPriorLoss(band=1),
        "precision": lambda: TemporalConsistencyLoss(-1),
        "frames": lambda: TemporalConsistencyLoss()(phi, frames * 255),
        "masks": lambda: RegionLoss()(phi, frames, (phi > 0) * 7),
        "key_frames": lambda: RegionLoss()(phi, frames, phi[:1] > 0, frames[:2]),
        "ignore": lambda: RegionLoss()(phi, frames, phi > 0, ignore=phi[:2] > 0),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"^{name} "):
            call()

"""The contract of every public op, as docs/library.md states it."""

import inspect

import numpy as np
import pytest
import torch
from contract_cases import CASES, InputFactory
from fixtures import DEVICES, assert_close, on_devices
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map

from hvx import ops

all_ops = pytest.mark.parametrize("name", CASES)


def make_arguments(name, **options):
    factory = InputFactory(**options)
    return CASES[name].tensors(factory) | CASES[name].shared(factory)


def call_op(name, tensors, op=None):
    """Return the op's results as a flat list."""
    return tree_leaves((op or getattr(ops, name))(**CASES[name].options | tensors))


def enable_gradients(name, tensors):
    return [
        leaf.requires_grad_()
        for key in CASES[name].differentiable
        for leaf in tree_leaves(tensors[key])
    ]


def compute_gradients(results, leaves):
    total = sum(result.sin().sum() for result in results)
    return list(torch.autograd.grad(total, leaves)) if leaves else []


def assert_all_close(actual, expected, tolerance=1e-4):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor.dtype, actual_tensor.device) == (
            expected_tensor.dtype,
            expected_tensor.device,
        )
        assert_close(actual_tensor, expected_tensor, tolerance)


def test_every_public_op_has_a_case_and_an_example():
    public = {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))}
    assert public == set(CASES)
    assert [name for name in public if ">>>" not in getattr(ops, name).__doc__] == []


@on_devices
@all_ops
def test_op_batches_over_leading_dimensions(name, device):
    batch, case = (2, 1, 3), CASES[name]
    factory = InputFactory(batch, torch.float64, device)
    tensors, shared = case.tensors(factory), case.shared(factory)
    results = call_op(name, tensors | shared)
    for index in np.ndindex(batch):
        unbatched = call_op(name, tree_map(lambda tensor, at=index: tensor[at], tensors) | shared)
        assert_all_close([result[index] for result in results], unbatched, 1e-6)


@on_devices
@all_ops
@pytest.mark.parametrize("batch", [(0,), (2, 0)])
def test_op_returns_empty_result_for_empty_batch(name, device, batch):
    single = call_op(name, make_arguments(name, batch=(), device=device))
    tensors = make_arguments(name, batch=batch, device=device)
    leaves = enable_gradients(name, tensors)
    results = call_op(name, tensors)
    assert [result.shape for result in results] == [batch + item.shape for item in single]
    assert not any(gradient.any() for gradient in compute_gradients(results, leaves))


@on_devices
@all_ops
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_op_preserves_device_and_dtype_and_rounds_only_result(name, device, dtype):
    tensors = make_arguments(name, dtype=dtype, device=device)
    float32_tensors = tree_map(lambda t: t.float() if t.is_floating_point() else t, tensors)
    expected = [
        result.to(CASES[name].returns or dtype) for result in call_op(name, float32_tensors)
    ]
    assert_all_close(call_op(name, tensors), expected, 1e-3 if dtype == torch.float64 else 1e-6)
    assert all(result.device.type == device for result in expected)


@on_devices
@all_ops
def test_op_accepts_any_strides_and_does_not_mutate_inputs(name, device):
    tensors = make_arguments(name, device=device)
    originals = tree_map(Tensor.clone, tensors)
    results = call_op(name, tensors)

    def make_strided(tensor):
        order = list(reversed(range(tensor.ndim)))
        return torch.stack([tensor.permute(order)] * 2, -1)[..., 0].permute(order)

    assert_all_close(call_op(name, tree_map(make_strided, tensors)), results)
    # A result must not be a view of an input either.
    for result in results:
        result.zero_()
    assert_all_close(tree_leaves(tensors), tree_leaves(originals), 0)


@on_devices
@all_ops
def test_op_ignores_autocast(name, device):
    tensors = make_arguments(name, device=device)
    expected = call_op(name, tensors)
    with torch.autocast(device, torch.bfloat16):
        assert_all_close(call_op(name, tensors), expected, 0)
        # A half-precision network output may be combined with float32 frames.
        first = next(iter(tensors))
        if tensors[first].is_floating_point():
            mixed = call_op(name, tensors | {first: tensors[first].bfloat16()})
            rounded = call_op(name, tensors | {first: tensors[first].bfloat16().float()})
            for actual_tensor, expected_tensor in zip(mixed, rounded, strict=True):
                assert actual_tensor.dtype == (CASES[name].returns or torch.bfloat16)
                assert_close(actual_tensor, expected_tensor, 1e-6)


@on_devices
@all_ops
def test_op_compiles_with_fullgraph(name, device):
    tensors = make_arguments(name, device=device)
    leaves = enable_gradients(name, tensors)
    compiled = torch.compile(getattr(ops, name), fullgraph=True, backend="aot_eager")
    actual, expected = call_op(name, tensors, compiled), call_op(name, tensors)
    assert_all_close(
        actual + compute_gradients(actual, leaves),
        expected + compute_gradients(expected, leaves),
        1e-3,
    )


@on_devices
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].differentiable])
def test_op_passes_gradcheck(name, device):
    tensors = make_arguments(name, batch=(1,), dtype=torch.float64, device=device)
    leaves = enable_gradients(name, tensors)

    def call_with_leaves(*values):
        replacements = dict(zip(map(id, leaves), values, strict=True))
        return tuple(call_op(name, tree_map(lambda t: replacements.get(id(t), t), tensors)))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(call_with_leaves, leaves, fast_mode=True, nondet_tol=1e-9)
    assert all(gradient.any() for gradient in compute_gradients(call_op(name, tensors), leaves))


@on_devices
@all_ops
@pytest.mark.parametrize("fill", [False, True], ids=["empty", "full"])
def test_empty_and_full_masks_give_finite_values_and_gradients(name, device, fill):
    tensors = make_arguments(name, device=device, fill=fill)
    leaves = enable_gradients(name, tensors)
    results = call_op(name, tensors)
    assert all(value.isfinite().all() for value in results + compute_gradients(results, leaves))


@all_ops
def test_op_error_names_invalid_argument(name):
    tensors = make_arguments(name)
    tensor_arguments = {key: value for key, value in tensors.items() if isinstance(value, Tensor)}
    invalid = [(key, value) for key, values in CASES[name].invalid.items() for value in values]
    first = next(iter(tensor_arguments))
    invalid += [(first, lambda tensor: tensor.flatten()[0]), (first, Tensor.numpy)]
    if tensor_arguments[first].is_floating_point():
        invalid.append((first, Tensor.long))
    for key, value in invalid:
        with pytest.raises((ValueError, TypeError), match=rf"^{key}\b"):
            call_op(name, tensors | {key: value(tensors[key]) if callable(value) else value})


@all_ops
def test_op_makes_no_host_transfer_on_fake_cuda(name):
    """Fake tensors reject mixed devices, and have no values for `.item()` to read."""
    real = make_arguments(name)
    shapes = [result.shape for result in call_op(name, real)]
    layouts = tree_map(lambda tensor: tensor.to("meta"), real)
    with FakeTensorMode():
        fake = tree_map(lambda t: torch.empty(t.shape, dtype=t.dtype, device="cuda"), layouts)
        results = call_op(name, fake)
    assert [(result.shape, result.device.type) for result in results] == [
        (s, "cuda") for s in shapes
    ]


if "cuda" in DEVICES:

    @all_ops
    def test_op_on_cuda_matches_cpu_deterministically_without_sync(name):
        tensors = make_arguments(name, device="cuda")
        first = call_op(name, tensors)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = call_op(name, tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_all_close(second, first, 0)
        on_cpu = call_op(name, tree_map(Tensor.cpu, tensors))
        assert_all_close([result.cpu() for result in first], on_cpu, 1e-3)

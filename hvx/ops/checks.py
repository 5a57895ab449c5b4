"""Argument validation and dtype promotion, shared by all ops."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Resampling and noise exceed [0, 1] by less than this; 8-bit and standardized images by more.
_OVERSHOOT = 0.1


def check_tensor(
    name: str,
    tensor: Tensor,
    *trailing: int | str,
    floating: bool = True,
    batch: Sequence[int] = (),
) -> None:
    """Raise unless `tensor`'s last dimensions are `trailing`, where a string matches any size.

    The leading dimensions must broadcast with `batch`.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    batch_ndim = tensor.ndim - len(trailing)
    sizes = zip(trailing, tensor.shape[batch_ndim:])  # noqa: B905
    if batch_ndim < 0 or any(not isinstance(n, str) and n != size for n, size in sizes):
        dimensions = ", ".join(map(str, trailing))
        raise ValueError(f"{name} must have shape (..., {dimensions}), not {tuple(tensor.shape)}")
    for size, batch_size in zip(tensor.shape[:batch_ndim][::-1], batch[::-1]):  # noqa: B905
        if size != batch_size and size != 1 and batch_size != 1:
            raise ValueError(f"{name} of shape {(*tensor.shape,)} must broadcast with {(*batch,)}")
    if floating and not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {tensor.dtype}")


def check_at_least(minimum: float, **values: Tensor | float | None) -> None:
    """Raise if a number is below `minimum`. Tensors are skipped, to avoid a host sync."""
    for name, value in values.items():
        if not (value is None or isinstance(value, Tensor) or value >= minimum):
            raise ValueError(f"{name} must be at least {minimum}, not {value}")


def check_positive(**values: Tensor | float) -> None:
    """Raise if a number is zero or negative. Tensors are skipped, as in `check_at_least`."""
    for name, value in values.items():
        if not (isinstance(value, Tensor) or value > 0):
            raise ValueError(f"{name} must be above 0, not {value}")


def is_host_readable(tensor: Tensor) -> bool:
    """Return whether reading `tensor`'s values needs neither a host sync nor a graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def check_unit_range(name: str, tensor: Tensor) -> None:
    """Raise unless values lie in [0, 1]. On CUDA or when compiled, assert on the device."""
    if not tensor.numel():
        return
    tensor = tensor.detach()
    if is_host_readable(tensor):
        low, high = float(tensor.amin()), float(tensor.amax())
        if math.isnan(low) or low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
            raise ValueError(f"{name} must lie in [0, 1], not in [{low:.3g}, {high:.3g}]")
    elif torch.compiler.is_dynamo_compiling():
        # torch.compile turns this statement into an assertion on the device.
        is_in_range = (tensor.amin() >= -_OVERSHOOT) & (tensor.amax() <= 1 + _OVERSHOOT)
        assert is_in_range, "images and probabilities must lie in [0, 1]"
    elif tensor.is_cuda:
        # This loss's kernel asserts that its input lies in [0, 1], with no host synchronization.
        extremes = (torch.stack(tensor.aminmax()).float() + _OVERSHOOT) / (1 + 2 * _OVERSHOOT)
        with torch.autocast("cuda", enabled=False):
            torch.nn.functional.binary_cross_entropy(extremes, extremes)


def promote_floats[**P, R](op: Callable[P, R]) -> Callable[P, R]:
    """Run `op` in float32 or wider, without autocast: bfloat16 is too coarse for a contour.

    The result has the dtype of the first floating-point tensor among the arguments.
    """

    @functools.wraps(op)
    def run_op(*args: P.args, **kwargs: P.kwargs) -> R:
        tensors = _find_float_tensors((*args, *[kwargs.get(name) for name in parameter_names]))
        if not tensors:
            return op(*args, **kwargs)
        result_dtype, device = tensors[0].dtype, tensors[0].device.type
        compute_dtype = torch.promote_types(result_dtype, torch.float32)
        is_autocast = device != "meta" and torch.is_autocast_enabled(device)
        if not is_autocast and all(tensor.dtype == compute_dtype for tensor in tensors):
            return op(*args, **kwargs)
        with torch.autocast("cpu" if device == "meta" else device, enabled=False):
            cast_kwargs = {key: _cast_floats(kwargs[key], compute_dtype) for key in kwargs}
            return _cast_floats(op(*_cast_floats(args, compute_dtype), **cast_kwargs), result_dtype)

    parameter_names = op.__code__.co_varnames[: op.__code__.co_argcount]
    # torch.compile limits recompilations by code object, so the ops must not share this one.
    function: Any = run_op
    function.__code__ = function.__code__.replace(co_name=op.__name__)
    return run_op


def _find_float_tensors(values: tuple[Any, ...]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, tuple):
            tensors += _find_float_tensors(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            tensors.append(value)
    return tensors


def _cast_floats(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, tuple):
        parts = [_cast_floats(part, dtype) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

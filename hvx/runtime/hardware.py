"""Choose the device, and the precision that is fastest on it."""

import logging
import warnings
from functools import cache

import torch

from hvx.errors import HvxError, get_first_line

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda`, `cuda:1` or `mps` to an available device."""
    if name == "auto":
        return torch.device("cuda" if _is_cuda_usable() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise HvxError(f"device={name} is unknown: use auto, cpu, cuda, cuda:1 or mps") from None
    if device.type == "cuda" and (cause := _find_cuda_error(device)):
        raise HvxError(
            f"device={name} cannot be used ({cause}): install a build of torch for this GPU and "
            "driver, or use device=cpu"
        )
    device_counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    if (device.index or 0) >= device_counts.get(device.type, 0):
        raise HvxError(f"device={name} is unavailable (torch finds no such GPU): use device=cpu")
    return device


@cache
def _is_cuda_usable() -> bool:
    if not torch.cuda.device_count():
        return False
    if cause := _find_cuda_error(torch.device("cuda")):
        log.warning("using the CPU, since this torch cannot use the GPU: %s", cause)
    return cause is None


@cache
def _find_cuda_error(device: torch.device) -> str | None:
    """Run a kernel: torch also counts a GPU whose architecture or driver its build lacks."""
    if (device.index or 0) >= torch.cuda.device_count():
        return None
    try:
        # torch describes an unsupported GPU in warnings of many lines.
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        return get_first_line(error)
    return None


def choose_network_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where it is native. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
        is_native = has_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if is_native else torch.float32

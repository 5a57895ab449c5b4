"""Quantize a network's weights and activations to int8.

In torch the quantization is only simulated; an engine lowers it to integer arithmetic. NNCF is not
used: its graphs were no faster, had 1.6 times the error in SAM's features, and took 18 s longer
each to prepare.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A few channels of a transformer have outlier activations. As in SmoothQuant (Xiao et al., 2023),
# this fraction of their scale migrates into the weights.
_SMOOTHING = 0.55


def quantize_modules(parts: Sequence[nn.Module], run_calibration: Callable[[], object]) -> None:
    """Quantize `parts` in place, with the activation ranges observed during `run_calibration`."""
    peaks: dict[nn.Module, Tensor] = {}

    def record_peak(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if type(layer) is nn.Linear:
            peak = inputs[0].abs().flatten(0, -2).amax(0)
        elif type(layer) is nn.ReLU and output.dim() == 4:
            peak = output.max()
        elif type(layer) is nn.Conv2d and layer.in_channels == 3:
            peak = inputs[0].abs().max()
        else:
            return
        peaks[layer] = peak.maximum(peaks.get(layer, peak))

    layers = [(part, name, layer) for part in parts for name, layer in part.named_modules()]
    hooks = [layer.register_forward_hook(record_peak) for _, _, layer in layers]
    run_calibration()
    for hook in hooks:
        hook.remove()
    # Round the peaks, so that a machine's summation order seldom changes the network.
    peaks = {layer: peak.bfloat16().float().clamp(min=1e-3) for layer, peak in peaks.items()}
    linear_class = _Linear if _has_vnni() else _LinearAsConvolution
    parts_with_relu = {
        part for part, _, layer in layers if type(layer) is nn.ReLU and layer in peaks
    }
    for part, name, layer in layers:
        if type(layer) is nn.Linear and layer in peaks:
            part.set_submodule(name, linear_class(layer, peaks[layer]))
        elif type(layer) is nn.ReLU and layer in peaks:
            part.set_submodule(name, _ActivationQuantizer(float(peaks[layer]), 0, 255))
        elif type(layer) is nn.Conv2d and part in parts_with_relu:
            # Only the first convolution's input is not a ReLU's output.
            head = [_ActivationQuantizer(float(peaks[layer]), -128, 127)] if layer in peaks else []
            part.set_submodule(name, nn.Sequential(*head, _Convolution(layer)))


def get_weight_limit() -> int:
    """Without VNNI instructions a CPU adds products in 16 bits, which 8-bit weights overflow."""
    return 127 if _has_vnni() else 63


def _has_vnni() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


@torch.library.custom_op("hvx::fake_quantize", mutates_args=())
def fake_quantize(x: Tensor, low: float, high: float) -> Tensor:
    """Round `x` to the nearest of 256 levels from `low` to `high`.

    torch's own operator cannot be exported with dynamic shapes, and OpenVINO does not recognize
    `round` and `clamp` as quantization.
    """
    step = (high - low) / 255
    return ((x.clamp(low, high) - low) / step).round() * step + low


fake_quantize.register_fake(lambda x, low, high: torch.empty_like(x))


def load_calibration_images(size: Sequence[int]) -> Iterator[Tensor]:
    """Yield (1, 3, *size) images from scikit-image's samples, which are free of copyright."""
    from skimage import data

    for image in (data.astronaut(), data.camera(), data.coffee(), data.rocket(), data.chelsea()):
        pixels = torch.tensor(image).reshape(*image.shape[:2], -1).permute(2, 0, 1)
        yield F.interpolate(pixels.expand(1, 3, -1, -1) / 255, tuple(size), mode="area")


class _QuantizedWeights(nn.Module):
    """int8 weights, with a scale for each output channel."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        axes = tuple(range(1, weight.dim()))
        peaks = weight.abs().amax(axes, keepdim=True).clamp(min=1e-9)
        self.scale: Tensor = nn.Buffer(peaks / get_weight_limit())
        self.integers: Tensor = nn.Buffer((weight / self.scale).round().to(torch.int8))

    def forward(self) -> Tensor:
        return self.integers.float() * self.scale


class _Linear(nn.Module):
    def __init__(self, layer: Any, peaks: Tensor) -> None:
        super().__init__()
        scales = peaks**_SMOOTHING / layer.weight.abs().amax(0).clamp(min=1e-4) ** (1 - _SMOOTHING)
        scales *= (peaks / scales).max() / 127
        self.gain, self.bias = nn.Buffer(1 / scales), layer.bias
        self.weights = _QuantizedWeights(layer.weight * scales)

    def forward(self, x: Tensor) -> Tensor:
        quantized = fake_quantize(x * self.gain, -128.0, 127.0)
        return F.linear(quantized, self.weights(), self.bias)


class _LinearAsConvolution(_Linear):
    """`_Linear` as a 1×1 convolution of unsigned inputs.

    Without VNNI, OpenVINO's int8 matrix product is no faster than its float32 one, but its int8
    convolution is twice as fast.
    """

    def __init__(self, layer: Any, peaks: Tensor) -> None:
        super().__init__(layer, peaks)
        self.unsigned_bias = nn.Buffer(self.bias - 128 * self.weights().sum(1))
        self.weights.integers = self.weights.integers[..., None, None]
        self.weights.scale = self.weights.scale[..., None, None]

    def forward(self, x: Tensor) -> Tensor:
        quantized = fake_quantize(x * self.gain + 128, 0.0, 255.0)
        image = quantized.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        output = F.conv2d(image, self.weights(), self.unsigned_bias)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class _ActivationQuantizer(nn.Module):
    """With `low` = 0 it is also a ReLU, for both the next convolution and the skip connection."""

    def __init__(self, peak: float, low: int, high: int) -> None:
        super().__init__()
        self.low, self.high = low * peak / high, peak

    def forward(self, x: Tensor) -> Tensor:
        return fake_quantize(x, self.low, self.high)


class _Convolution(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.weights, self.bias = _QuantizedWeights(layer.weight), layer.bias
        self.options: Any = layer.stride, layer.padding, layer.dilation, layer.groups

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weights(), self.bias, *self.options)

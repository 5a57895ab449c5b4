"""Run networks on an x86 CPU through OpenVINO, which multiplies int8 four times as fast as floats.

Each part of a model is exported from its torch definition when it is first called, and cached
beside Hugging Face's cache. A later run then needs neither transformers nor the original weights.
"""

import logging
import platform
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hvx.runtime.engine_cache import EngineCache, compute_digest
from hvx.runtime.int8 import get_weight_limit

log = logging.getLogger(__name__)

# OpenVINO's bfloat16 attention is wrong for eight queries or fewer, so floats stay float32.
_OPTIONS = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
# torch.export is not thread-safe.
_compile_lock = Lock()


def is_available(device: torch.device) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and find_spec("openvino") is not None


class Engine:
    """A proxy for a module: its buffers are attributes, and its children can be called.

    Args:
        build_module: creates the module. It is called only on a cache miss.
        weights_directory: the directory that the module is loaded from.
        options: any other value that changes the module.
        dynamic_axes: for some children, an argument's index and its axes that may have any size.
            Any other change of shape, except of the batch size, is exported separately.
    """

    def __init__(
        self,
        build_module: Callable[[], nn.Module],
        weights_directory: Path,
        options: object,
        dynamic_axes: Mapping[str, tuple[int, tuple[int, ...]]],
    ) -> None:
        self._build_module, self._dynamic_axes = build_module, dynamic_axes
        self._cache = EngineCache(weights_directory, (options, get_weight_limit()))
        self._compiled_models: dict[tuple[str, int], Any] = {}
        self._buffers = self._cache.load_or_create(
            "buffers/all.safetensors",
            lambda: {name: t.clone() for name, t in self._module.named_buffers(recurse=False)},
            # `save_file` ignores the umask, so other users could not read the file.
            lambda buffers, path: path.write_bytes(safetensors.torch.save(buffers)),
            safetensors.torch.load_file,
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._buffers[name] if name in self._buffers else partial(self._run_part, name)

    @cached_property
    def _module(self) -> nn.Module:
        log.info("preparing a network for the CPU; later runs will reuse it")
        with torch.inference_mode(False), torch.no_grad():
            return self._build_module()

    def _run_part(self, part: str, *arguments: Tensor) -> Tensor | tuple[Tensor, ...]:
        model = self._get_compiled_model(part, [argument[:1] for argument in arguments])
        # Calling `model` itself would reuse one request's buffers across threads.
        request = model.create_infer_request()
        # NumPy does the copying: after an op, torch's threads spin for milliseconds on our cores.
        arrays = [np.ascontiguousarray(argument.numpy())[:, None] for argument in arguments]
        rows = [
            request.infer(list(row), share_inputs=True).to_tuple()
            for row in zip(*arrays, strict=True)
        ]
        outputs = [torch.from_numpy(np.concatenate(parts)) for parts in zip(*rows, strict=True)]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _get_compiled_model(self, part: str, example: list[Tensor]) -> Any:
        shapes = [list(tensor.shape) for tensor in example]
        argument_index, axes = self._dynamic_axes.get(part, (0, ()))
        for axis in axes:
            shapes[argument_index][axis] = -1
        key = f"{part}-{compute_digest(shapes)}", torch.get_num_threads()
        if key not in self._compiled_models:
            with _compile_lock:
                if key not in self._compiled_models:
                    export = partial(self._export_part, part, example, shapes)
                    self._compiled_models[key] = self._compile_model(*key, export)
        return self._compiled_models[key]

    def _compile_model(self, name: str, thread_count: int, export: Callable[[], Any]) -> Any:
        """Cache the portable graph, and its CPU-specific compiled form, which loads 3× faster."""
        core, options = _get_core(), _OPTIONS | {"INFERENCE_NUM_THREADS": thread_count}
        save_graph = partial(_import_openvino().save_model, compress_to_fp16=False)

        @cache
        def compile_graph() -> Any:
            path = f"{name}/graph.xml"
            graph = self._cache.load_or_create(path, export, save_graph, core.read_model)
            return core.compile_model(graph, "CPU", options)

        serialized = self._cache.load_or_create(
            f"{name}-{compute_digest(core.get_property('CPU', 'FULL_DEVICE_NAME'))}/compiled",
            lambda: compile_graph().export_model().getvalue(),
            lambda data, path: path.write_bytes(data),
            Path.read_bytes,
        )
        # Virtual machines give one name to CPUs with different instructions.
        with suppress(RuntimeError):
            return core.import_model(serialized, "CPU", options)
        return compile_graph()

    def _export_part(self, part: str, example: list[Tensor], shapes: list[list[int]]) -> Any:
        module = self._module.get_submodule(part)
        dynamic_shapes = tuple(
            {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size < 0}
            for shape in shapes
        )
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            inputs = tuple(t.clone(memory_format=torch.contiguous_format) for t in example)
            program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
            return _import_openvino().convert_model(
                program, input=shapes, extension=_create_fake_quantize_converter()
            )


def _create_fake_quantize_converter() -> Any:
    """Map `int8.fake_quantize` to FakeQuantize, which OpenVINO lowers to integer arithmetic."""
    operations = _import_openvino().opset13
    from openvino.frontend.pytorch import ConversionExtension

    def convert_node(node: Any) -> Any:
        low, high = (
            operations.constant(np.float32(node.get_values_from_const_input(index)))
            for index in (1, 2)
        )
        return operations.fake_quantize(node.get_input(0), low, high, low, high, 256).outputs()

    return ConversionExtension("hvx.fake_quantize.default", convert_node)


@cache
def _import_openvino() -> Any:
    """Import it without its telemetry, which would report each import and export to Google."""
    telemetry = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        del sys.modules["openvino_telemetry"]
        if telemetry:
            sys.modules["openvino_telemetry"] = telemetry
    return openvino


@cache
def _get_core() -> Any:
    """Return the only `Core`. Each installs a signal stack, and frees it when it is destroyed.

    If two are destroyed in the wrong order, the next signal, such as Ctrl-C, crashes the process.
    """
    return _import_openvino().Core()

"""A disk cache of network outputs, so that a run computes only inputs that are new."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import hvx.models
from hvx.pipeline import Pipeline
from hvx.runtime.graphs import map_outputs
from hvx.runtime.hardware import choose_network_dtype

_METHODS = ("segment_from_points", "segment_from_memories", "predict_candidates", "encode_masks")


class _NetworkProxy:
    """Routes inference calls through `hook(method_name, method, *tensors)`."""

    def __init__(self, network: Any, hook: Callable[..., Any]) -> None:
        self._network, self._hook = network, hook

    def __call__(self, *tensors: Tensor) -> Any:
        return self._hook("__call__", self._network, *tensors)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._network, name)
        return partial(self._hook, name, attribute) if name in _METHODS else attribute


class InferenceCache:
    """Keys outputs by the whole input batch, so cached and uncached runs give identical masks.

    Attributes:
        counts: the numbers of `computed` and `reused` calls.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory / "inference"
        self._directory.mkdir(parents=True, exist_ok=True)
        self.counts: Counter[str] = Counter()

    def wrap_pipeline(self, source: Pipeline) -> Pipeline:
        """Return a pipeline with the settings and networks of `source` that uses the cache."""
        # CUDA graph replays would bypass the proxy, and a GPU is fast enough without the cache.
        if source.device.type != "cpu":
            return source
        # The key covers everything that affects an output, including the models' source code.
        files = sorted(Path(hvx.models.__file__).parent.rglob("*.py"))
        code_hash = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
        precision = choose_network_dtype(source.device), source.uses_int8
        keyframes = source.settings.keyframes
        # The embedder only computes color histograms, so it is not cached.
        model_keys = {
            "detector": source.settings.detector.model,
            "mask_model": (keyframes.model, keyframes.size, keyframes.memories, keyframes.bias),
        }
        pipeline = Pipeline(source.settings, str(source.device))
        for name, model_key in model_keys.items():
            if (network := getattr(source, name)) is not None:
                key = code_hash, torch.__version__, precision, model_key
                setattr(pipeline, name, _NetworkProxy(network, partial(self._get_output, key)))
        return pipeline

    def _get_output(
        self, key: object, method_name: str, method: Callable[..., Any], *tensors: Tensor
    ) -> Any:
        signature = [(tensor.shape, tensor.dtype) for tensor in tensors]
        digest = hashlib.sha256(repr((key, method_name, signature)).encode())
        for tensor in tensors:
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        if (path := self._directory / digest.hexdigest()).exists():
            self.counts["reused"] += 1
            return pickle.loads(path.read_bytes())
        self.counts["computed"] += 1
        # Pickling a view would save its whole storage.
        output = map_outputs(Tensor.clone, method(*tensors))
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_bytes(pickle.dumps(output))
        temporary_path.replace(path)
        return output

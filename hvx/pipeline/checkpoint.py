"""The state between chunks, serialized as a JSON tree that refers to safetensors."""

import json
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save

from hvx.tracking.base import TrackerState
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.reid import Gallery, Person, Sighting
from hvx.tracking.scenery import Still
from hvx.tracking.scheduler import LastLook
from hvx.tracking.track import Status, Track


@dataclass(frozen=True)
class State:
    """The bounded state that the chunk starting at frame `stop` depends on."""

    stop: int
    tracker: TrackerState
    gallery: Gallery


_CLASSES = {
    cls.__name__: cls
    for cls in (State, TrackerState, Track, KeyFrame, LastLook, Still, Gallery, Person, Sighting)
}


def serialize_state(state: State) -> bytes:
    tensors: dict[str, torch.Tensor] = {}

    def encode_value(value: Any) -> Any:
        if is_dataclass(value):
            return {"kind": type(value).__name__, **vars(value)}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray) and value.shape in ((2,), (4,)):
            # Most arrays are boxes, which are faster to serialize as lists than as tensors.
            return {"kind": "list", "values": value.tolist(), "dtype": value.dtype.name}
        name = str(len(tensors))
        tensors[name] = torch.as_tensor(value).cpu().clone(memory_format=torch.contiguous_format)
        return {"kind": "array" if isinstance(value, np.ndarray) else "tensor", "name": name}

    tree = bytearray(json.dumps(state, default=encode_value), "ascii")
    return save({**tensors, "tree": torch.frombuffer(tree, dtype=torch.uint8)})


def deserialize_state(data: bytes, device: torch.device) -> State:
    tensors = load(data)

    def decode_object(fields: dict[str, Any]) -> Any:
        kind = fields.pop("kind")
        if kind == "Track":
            fields["status"] = Status(fields["status"])
            fields["memories"] = [memory.to(device) for memory in fields["memories"]]
        if fields.get("memory") is not None:
            fields["memory"] = fields["memory"].to(device)
        if kind in _CLASSES:
            return _CLASSES[kind](**fields)
        if kind == "list":
            return np.array(fields["values"], fields["dtype"])
        tensor = tensors[fields["name"]]
        return tensor.numpy() if kind == "array" else tensor

    return json.loads(tensors["tree"].numpy().tobytes(), object_hook=decode_object)

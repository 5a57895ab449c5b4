"""Each person's space-time volume as a watertight mesh, in binary glTF."""

import json
import math
import shutil
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.typing import NDArray
from skimage.measure import block_reduce, marching_cubes

from hvx.errors import HvxError
from hvx.exports.palette import get_person_color
from hvx.exports.visible_spans import VisibleSpan, find_visible_spans
from hvx.results.volumes import Instance, Volumes

_LONG_SIDE_CELLS, _MAX_TIME_SLICES, _MAX_VOXELS = 64, 600, 4_000_000

type Mesh = tuple[NDArray, NDArray]


class _VoxelGrid:
    """A mask's occupancy (0 to 255) on every `stride`th frame of `span`, with a zero border."""

    def __init__(self, span: VisibleSpan, stride: int) -> None:
        self.frames = sorted({*span.frames[::stride], span.frames[-1]})
        self.slice_indices = {frame: index for index, frame in enumerate(self.frames, 1)}
        self.origin = span.low.min(0)
        extent = span.high.max(0) - self.origin
        min_cell_size = math.sqrt(extent.prod() * len(self.frames) / _MAX_VOXELS)
        long_side = np.median((span.high - span.low).max(1))
        self.cell_size = math.ceil(max(long_side / _LONG_SIDE_CELLS, min_cell_size))
        column_count, row_count = -(-extent // self.cell_size) + 2
        self.voxels = np.zeros((len(self.frames) + 2, row_count, column_count), np.uint8)

    def add_mask(self, frame: int, person: Instance) -> None:
        (column, row), (left, top) = divmod((person.left, person.top) - self.origin, self.cell_size)
        cells = block_reduce(np.pad(person.mask, ((top, 0), (left, 0))), self.cell_size, np.mean)
        region = self.voxels[self.slice_indices[frame], row + 1 :, column + 1 :]
        region[: cells.shape[0], : cells.shape[1]] = np.ceil(255 * cells)

    def extract_mesh(self, height: int) -> Mesh:
        """Return vertices (x, height − y, frame number) and outward-facing triangles."""
        # The isovalue is half the maximum, so that a mask thinner than a cell still has a surface.
        vertices, faces, *_ = marching_cubes(self.voxels, self.voxels.max() // 2 + 0.5)
        x, y = (self.origin + (vertices[:, :0:-1] - 0.5) * self.cell_size).T
        frames = [self.frames[0] - 1, *self.frames, self.frames[-1] + 1]
        z = np.interp(vertices[:, 0], range(len(frames)), frames)
        return np.column_stack([x, height - y, z]), faces[:, ::-1]


def write_volume(volumes: Volumes, directory: Path, video: object) -> None:
    # The unit is the frame's height in x and y, and one second in z.
    scale = [1 / volumes.height, 1 / volumes.height, 1 / volumes.fps]
    arrays: dict[str, list] = defaultdict(list)
    with TemporaryFile(dir=directory) as buffer:
        for index, (person_id, (vertices, faces)) in enumerate(_generate_meshes(volumes)):
            name = f"person_{person_id}"
            linear_color = [(value / 255) ** 2.2 for value in get_person_color(person_id)]
            material = {"baseColorFactor": [*linear_color, 1], "metallicFactor": 0}
            primitive = {
                "attributes": {"POSITION": _add_accessor(vertices.astype("<f4"), buffer, arrays)},
                "indices": _add_accessor(faces.astype("<u4").ravel(), buffer, arrays),
                "material": index,
            }
            arrays["materials"].append({"name": name, "pbrMetallicRoughness": material})
            arrays["meshes"].append({"name": name, "primitives": [primitive]})
            arrays["nodes"].append({"name": name, "mesh": index, "scale": scale})
        _write_glb(directory / "volume.glb", arrays, buffer)


def _generate_meshes(volumes: Volumes) -> Iterator[tuple[int, Mesh]]:
    """Yield (person id, mesh) at each person's last frame."""
    spans = find_visible_spans(volumes)
    frame_counts = {id_: sum(len(span.frames) for span in spans[id_]) for id_ in spans}
    grids: dict[int, _VoxelGrid] = {}
    meshes: dict[int, list[Mesh]] = defaultdict(list)
    for frame in range(volumes.start, volumes.stop):
        for person in volumes.instances(frame):
            if person.id not in grids:
                stride = math.ceil(frame_counts[person.id] / _MAX_TIME_SLICES)
                grids[person.id] = _VoxelGrid(spans[person.id].pop(0), stride)
            if frame in grids[person.id].slice_indices:
                grids[person.id].add_mask(frame, person)
            if frame == grids[person.id].frames[-1]:
                meshes[person.id].append(grids.pop(person.id).extract_mesh(volumes.height))
                if not spans[person.id]:
                    yield person.id, _merge_meshes(meshes.pop(person.id))


def _merge_meshes(meshes: list[Mesh]) -> Mesh:
    offsets = np.cumsum([0, *(len(vertices) for vertices, _ in meshes[:-1])])
    faces = [faces + offset for (_, faces), offset in zip(meshes, offsets, strict=True)]
    return np.concatenate([vertices for vertices, _ in meshes]), np.concatenate(faces)


def _add_accessor(values: NDArray, buffer: IO[bytes], arrays: dict[str, list]) -> int:
    """Append (N, 3) floats or (N,) indices to `buffer`, and return their accessor's index."""
    index = len(arrays["accessors"])
    accessor = {"bufferView": index, "count": len(values), "componentType": 5125, "type": "SCALAR"}
    if values.ndim == 2:
        bounds = {"min": values.min(0).tolist(), "max": values.max(0).tolist()}
        accessor |= {"componentType": 5126, "type": "VEC3", **bounds}
    view = {"buffer": 0, "byteOffset": buffer.tell(), "byteLength": values.nbytes}
    arrays["accessors"].append(accessor)
    arrays["bufferViews"].append(view)
    buffer.write(values.tobytes())
    return index


def _write_glb(path: Path, arrays: dict[str, list], buffer: IO[bytes]) -> None:
    buffer_size = buffer.tell()
    # glTF forbids empty arrays and buffers, so an empty result has only an empty scene.
    gltf: dict = {"asset": {"version": "2.0", "generator": "hvx"}, "scene": 0, "scenes": [{}]}
    if buffer_size:
        gltf["scenes"][0]["nodes"] = list(range(len(arrays["nodes"])))
        gltf |= {**arrays, "buffers": [{"byteLength": buffer_size}]}
    text = json.dumps(gltf).encode()
    text += b" " * (-len(text) % 4)
    file_size = 20 + len(text) + (buffer_size and 8 + buffer_size)
    if file_size >= 2**32:
        raise HvxError("volume.glb would exceed glTF's 4 GiB limit; select fewer ids with people=")
    with path.open("wb") as file:
        file.write(struct.pack("<4sIII4s", b"glTF", 2, file_size, len(text), b"JSON") + text)
        if buffer_size:
            file.write(struct.pack("<I4s", buffer_size, b"BIN"))
            buffer.seek(0)
            shutil.copyfileobj(buffer, file)

"""Encode generated frames as a video file."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import ArrayLike

from benchmarks.runs import FPS


def write_video(path: Path, frames: Iterable[ArrayLike]) -> Path:
    """Encode uint8 (3, H, W) `frames` as H.264 at `FPS`, and return `path`."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast"})
        packets = []
        for frame in frames:
            image = av.VideoFrame.from_ndarray(np.asarray(frame).transpose(1, 2, 0).copy())
            if not (context := stream.codec_context).is_open:
                context.width, context.height = image.width, image.height
            packets += stream.encode(image)
        for index, packet in enumerate(packets + stream.encode()):
            packet.time_base, packet.duration = Fraction(1, FPS), 1
            packet.pts = packet.dts = index
            container.mux(packet)
    return path

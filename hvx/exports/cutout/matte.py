"""Alpha as a grayscale video, which a video editor applies to the source as a luma matte."""

from pathlib import Path

import av
import numpy as np

from hvx.exports.cutout.layers import CutoutExtractor
from hvx.results.volumes import Volumes
from hvx.video.encoding.conversion import SDR_TAGS, get_planes, pad_to_even_size, read_yuv_frames
from hvx.video.encoding.encoder import H264, Codec, VideoEncoder
from hvx.video.source import VideoSource

# A low CRF, because ringing around an edge would reveal background pixels.
_CODEC = Codec(H264.name, H264.pixel_format, H264.options | {"crf": "10"})


def write_matte(
    volumes: Volumes, directory: Path, video: VideoSource, choke: float = 0, feather: float = 0
) -> None:
    extractor = CutoutExtractor(volumes, choke, feather)
    limited_range_table = np.rint(np.linspace(16, 235, 256)).astype(np.uint8)
    path = directory / "matte.mp4"
    with VideoEncoder(path, _CODEC, video, audio="all", timecode=True) as encoder:
        for frame, _ in read_yuv_frames(video, volumes.start, volumes.stop, "yuv444p"):
            alpha = extractor.extract_cutout(frame.number, get_planes(frame.image)).alpha
            image = av.VideoFrame(video.width, video.height, _CODEC.pixel_format)
            luma, cb, cr = get_planes(image)
            luma[:], cb[:], cr[:] = limited_range_table.take(alpha), 128, 128
            encoder.write_frame(pad_to_even_size(image), SDR_TAGS, frame.seconds, frame.duration)

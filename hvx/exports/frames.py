"""The source's frames as displayed, under the filenames that the annotation formats refer to."""

from pathlib import Path

from PIL import Image

from hvx.exports.annotations.source_info import create_frame_namer
from hvx.results.volumes import Volumes
from hvx.video.encoding.images import save_image
from hvx.video.source import VideoSource, prefetch_items


def write_frames(volumes: Volumes, directory: Path, video: VideoSource) -> None:
    (directory / "frames").mkdir()
    get_filename = create_frame_namer(volumes)
    for frame in prefetch_items(video.decode_srgb_frames(volumes.start, volumes.stop)):
        rgb = frame.image.to_ndarray(width=video.width, height=video.height, format="rgb24")
        path = directory / "frames" / get_filename(frame.number)
        save_image(Image.fromarray(rgb), path, quality=95)

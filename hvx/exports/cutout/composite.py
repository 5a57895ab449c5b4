"""The selected people over a new background."""

from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np
from av.video.reformatter import VideoReformatter

from hvx.exports.cutout.backgrounds import BLUR, BackgroundRenderer, open_background
from hvx.exports.cutout.layers import CutoutExtractor, blend_images, blur_weighted_colors
from hvx.exports.redaction import create_mask_generator
from hvx.exports.redaction.rendering import redact_planes
from hvx.results.volumes import Volumes
from hvx.video.display import is_wide_gamut
from hvx.video.encoding.conversion import SDR_TAGS, FrameConverter, get_planes, pad_to_even_size
from hvx.video.encoding.encoder import H264_HIGH_QUALITY, VideoEncoder
from hvx.video.source import VideoSource, prefetch_items

# Of the frame's short side.
_BLUR_RADIUS_FRACTION = 0.05


def write_composite(
    volumes: Volumes,
    directory: Path,
    video: VideoSource,
    background: str = BLUR,
    choke: float = 0,
    feather: float = 0,
) -> None:
    size, replacement = (video.width, video.height), open_background(background)
    convert, scaler = FrameConverter(video.color_tags, "yuv444p", sdr=True), VideoReformatter()
    extractor = CutoutExtractor(volumes, choke, feather)
    everyone, redactions = volumes.everyone(), None
    if not replacement and volumes.ids != everyone.ids:
        redactions = iter(create_mask_generator(everyone, video, volumes.ids, held_objects=False))
    with (
        VideoEncoder(directory / "composite.mp4", H264_HIGH_QUALITY, video, audio="all") as encoder,
        closing(BackgroundRenderer(replacement, size))
        if replacement
        else nullcontext() as renderer,
    ):
        # Backgrounds are sRGB, so the foreground must be too.
        for frame in prefetch_items(video.decode_srgb_frames(volumes.start, volumes.stop)):
            image = convert(frame.image, *size)
            cutout = extractor.extract_cutout(frame.number, planes := get_planes(image))
            if renderer:
                backdrop = renderer.render_planes(frame.seconds, image.colorspace)
            else:
                source = cutout.source
                if redactions:
                    # The blur alone would leave a large face recognizable.
                    source = np.array(source)
                    redact_planes(list(source), next(redactions), "blur")
                # Exclude the people from the blur, or their colors would form a halo.
                weights, radius = (
                    (cutout.raw_alpha < 8).view(np.uint8),
                    _BLUR_RADIUS_FRACTION * min(size),
                )
                backdrop = list(blur_weighted_colors(source, weights, radius))
            for plane, front, back in zip(planes, cutout.foreground, backdrop, strict=True):
                plane[:] = blend_images(front, back, cutout.alpha)
            image = pad_to_even_size(scaler.reformat(image, format="yuv420p", threads=1))
            color_tags = SDR_TAGS if is_wide_gamut(video.color_tags) else convert.color
            encoder.write_frame(image, color_tags, frame.seconds, frame.duration)

"""A stabilized clip per person, and a CSV file with each frame's crop box in the source."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter1d, maximum_filter1d

from hvx.errors import HvxError
from hvx.exports.visible_spans import VisibleSpan, find_visible_spans
from hvx.results.volumes import Instance, Volumes
from hvx.video.encoding.conversion import FrameConverter
from hvx.video.encoding.encoder import H264, VideoEncoder
from hvx.video.source import DecodedFrame, VideoSource, prefetch_items

# Zoom is smoothed more, because it is more distracting.
_PAN_SIGMA_SECONDS, _ZOOM_SIGMA_SECONDS = 0.25, 0.5
_MARGIN_FACTOR = 1.1
_LONG_SIDE_RANGE = (64, 1080)
# Each open clip has an encoder. Any further people need another decoding pass.
_MAX_OPEN_CLIPS = 12

type ClipWriter = Generator[None, tuple[DecodedFrame, Image.Image, Instance | None]]


def write_crops(
    volumes: Volumes,
    directory: Path,
    video: VideoSource,
    crop_size: Sequence[int] | None = None,
    crop_mask: bool = False,
) -> None:
    """`crop_size` is every clip's (height, width). `crop_mask` makes the background black."""
    (directory / "crops").mkdir()
    pending = find_visible_spans(volumes)
    first_id = min(pending, default=0)

    def open_clip(person_id: int) -> ClipWriter:
        path, spans = directory / "crops" / f"{person_id}.mp4", pending.pop(person_id)
        size = np.array(crop_size[::-1]) if crop_size else _choose_clip_size(spans)
        return _write_clip(path, video, spans, size, is_first=person_id == first_id)

    while pending:
        starts = sorted((spans[0].frames.start, id_) for id_, spans in pending.items())[::-1]
        with ExitStack() as stack:
            _run_pass(starts, stack, open_clip, video, volumes if crop_mask else None)


def _run_pass(
    starts: list[tuple[int, int]],
    stack: ExitStack,
    open_clip: Callable[[int], ClipWriter],
    video: VideoSource,
    masks: Volumes | None,
) -> None:
    """Decode `video` once, and write the (frame, id) `starts` that `_MAX_OPEN_CLIPS` allows."""
    clips: dict[int, ClipWriter] = {}
    for frame in prefetch_items(video.decode_frames(starts[-1][0], None, sdr=True)):
        while starts and starts[-1][0] == frame.number:
            person_id = starts.pop()[1]
            if len(clips) < _MAX_OPEN_CLIPS:
                clips[person_id] = stack.enter_context(closing(open_clip(person_id)))
                next(clips[person_id])
        if clips:
            image = _convert_to_pillow(frame.image, video.width, video.height)
            people = {p.id: p for p in masks.instances(frame.number)} if masks else {}
        for person_id, clip in list(clips.items()):
            try:
                clip.send((frame, image, people.get(person_id)))
            except StopIteration:
                del clips[person_id]
        if not (clips or starts):
            return
    raise HvxError(f"{video.path} has fewer frames than the result; set source= to the original")


def _write_clip(
    path: Path, video: VideoSource, spans: list[VisibleSpan], size: NDArray, is_first: bool
) -> ClipWriter:
    """Receive every frame from the first of `spans` to the last, and encode those inside them."""
    convert = FrameConverter(video.color_tags, H264.pixel_format, sdr=True)
    encoder = VideoEncoder(path, H264, video, thread_count=1, is_cropped=True)
    encoder.export_name = path.parent.name if is_first else None
    clip_seconds = Fraction(0)
    with encoder, path.with_suffix(".csv").open("w", newline="\n") as csv_file:
        csv_file.write("frame,left,top,right,bottom\n")
        for span in spans:
            for number, box in zip(span.frames, _smooth_boxes(span, size, video), strict=True):
                frame, image, person = yield
                while frame.number < number:
                    frame, image, person = yield
                if number == span.frames.start:
                    time_offset = frame.seconds - clip_seconds
                crop = convert(_resample_crop(image, box, size, person), *size)
                clip_seconds = frame.seconds - time_offset
                encoder.write_frame(crop, convert.color, clip_seconds, frame.duration)
                clip_seconds += frame.duration
                csv_file.write(f"{number},{','.join(f'{edge:.2f}' for edge in box)}\n")


def _choose_clip_size(spans: list[VisibleSpan]) -> NDArray:
    """Return an even (width, height) from the 90th percentile of the person's box size."""
    box_size = np.percentile(np.concatenate([span.high - span.low for span in spans]), 90, axis=0)
    aspect = np.array([np.clip(box_size[0] / box_size[1], 9 / 16, 16 / 9), 1])
    long_side = (_MARGIN_FACTOR * (box_size / aspect).max() * aspect.max()).clip(*_LONG_SIDE_RANGE)
    return 2 * np.rint(long_side * aspect / aspect.max() / 2).astype(int)


def _smooth_boxes(span: VisibleSpan, size: NDArray, video: VideoSource) -> NDArray:
    """Return (N, 4) crop boxes with the aspect ratio of `size` that contain `span`'s boxes."""
    smooth_values = partial(gaussian_filter1d, axis=0, mode="nearest", truncate=3)
    center = smooth_values((span.low + span.high) / 2, _PAN_SIGMA_SECONDS * video.fps)
    min_scale = (2 * np.maximum(center - span.low, span.high - center) / size).max(1)
    # A maximum filter as wide as the Gaussian kernel keeps the smoothed scale above `min_scale`.
    sigma = _ZOOM_SIGMA_SECONDS * video.fps
    scale = smooth_values(maximum_filter1d(min_scale, 2 * int(3 * sigma + 0.5) + 1), sigma)
    sizes = _MARGIN_FACTOR * scale[:, None] * size
    slack = np.array([video.width, video.height]) - sizes
    low = np.where(slack > 0, np.clip(center - sizes / 2, 0, np.abs(slack)), slack / 2)
    return np.hstack([low, low + sizes])


def _convert_to_pillow(image: av.VideoFrame, width: int, height: int) -> Image.Image:
    """RGBX is Pillow's native layout, so it wraps the buffer without a copy."""
    [plane] = image.reformat(width, height, "rgb0", threads=1).planes
    stride = abs(plane.line_size), np.sign(plane.line_size)
    return Image.frombuffer("RGBX", (width, height), plane, "raw", "RGBX", *stride)  # type: ignore[arg-type]


def _resample_crop(
    image: Image.Image, box: NDArray, size: NDArray, person: Instance | None
) -> av.VideoFrame:
    """Sample `box` at subpixel precision, since rounding it would make the clip jitter."""
    left, top, right, bottom = np.floor(box).astype(int).tolist()
    crop = image.crop((left, top, right + 1, bottom + 1))
    if person:
        # Mask before resampling, so that no background bleeds into the edge.
        background = ~person.extract_region(top, bottom + 1, left, right + 1)
        crop.paste((0, 0, 0, 255), mask=Image.fromarray(background))
    crop = crop.resize(tuple(size), Image.Resampling.BICUBIC, tuple(box - (left, top, left, top)))
    return av.VideoFrame.from_numpy_buffer(np.asarray(crop), "rgba")

"""The `hide` export: the source with everyone except `keep` redacted.

`selection` and `appearance` decide on which frames an id is kept. `mask_generator` combines the
masks with `face_tracks`, unmatched `detections` and `box_propagation`, and draws them on a
`canvas`. `rendering` applies the result, and `risks` lists the moments to check.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import av

from hvx.errors import HvxError
from hvx.exports.redaction.appearance import find_foreign_frames
from hvx.exports.redaction.mask_generator import RedactionMaskGenerator
from hvx.exports.redaction.rendering import redact_planes
from hvx.exports.redaction.risks import draw_tile, save_sheet
from hvx.exports.redaction.selection import follow_kept_people
from hvx.results.volumes import Volumes
from hvx.video.encoding.conversion import get_planes, pad_to_even_size, read_yuv_frames
from hvx.video.encoding.encoder import H264_HIGH_QUALITY, VideoEncoder
from hvx.video.encoding.timecode import format_time
from hvx.video.loading import open_source
from hvx.video.source import VideoSource, prefetch_items

log = logging.getLogger(__name__)


def write_hide(
    volumes: Volumes,
    directory: Path,
    video: VideoSource,
    hide: str = "blur",
    keep: Sequence[int] = (),
    hide_region: str = "body",
    hide_boxes: Sequence[Sequence[float]] = (),
    held_objects: bool = True,
    keep_revision: int | None = None,
) -> None:
    """`keep` holds ids of `keep_revision`, by default the current revision."""
    everyone = volumes.everyone()
    if volumes.ids != everyone.ids:
        log.warning("hide.mp4 ignores people=, and hides every id that is not in keep=")
    for left, top, right, bottom in hide_boxes:
        if (
            right <= 0
            or bottom <= 0
            or left >= volumes.width
            or top >= volumes.height
            or max(right, bottom) <= 1
        ):
            raise HvxError(
                f"hide_boxes has {[left, top, right, bottom]}, which is not a box in pixels within "
                f"the {volumes.width}×{volumes.height} frame"
            )
    if hide_region == "head" and volumes.store.evidence.get_frame(volumes.start).faces is None:
        log.warning("hide_region=head needs the face detector, so whole bodies are hidden")
    generator = create_mask_generator(
        everyone, video, keep, keep_revision, hide_region, hide_boxes, held_objects
    )
    with VideoEncoder(directory / "hide.mp4", H264_HIGH_QUALITY, video, audio="default") as encoder:
        frames = read_yuv_frames(video, volumes.start, volumes.stop, "yuv420p")
        for (frame, color_tags), mask in zip(frames, prefetch_items(iter(generator)), strict=True):
            image = _strip_side_data(pad_to_even_size(frame.image))
            redact_planes(get_planes(image), mask, hide)
            encoder.write_frame(image, color_tags, frame.seconds, frame.duration)
    _report_risks(volumes, directory, generator)


def create_mask_generator(
    volumes: Volumes,
    video: VideoSource,
    keep: Sequence[int],
    keep_revision: int | None = None,
    region: str = "body",
    fixed_boxes: Sequence[Sequence[float]] = (),
    held_objects: bool = True,
) -> RedactionMaskGenerator:
    revision = volumes.revision if keep_revision is None else keep_revision
    kept = follow_kept_people(volumes, keep, revision)
    if kept.keys() != set(keep) or any(kept.values()):
        log.warning(
            "keep=%s was chosen in revision %d; only those people's masks stay visible, now with "
            "the ids %s. To choose again, run export=hide with keep=",
            *(list(keep), revision, sorted(kept)),
        )
    for person_id, ranges in find_foreign_frames(volumes, video, list(kept)).items():
        kept[person_id] += ranges
        if ranges:
            log.warning(
                "kept id %d changes appearance, so it is hidden on %d frames, first on frame %d. "
                "If that is a person to keep, split the id there and keep both parts",
                *(person_id, sum(map(len, ranges)), min(frames.start for frames in ranges)),
            )
    return RedactionMaskGenerator(volumes, kept, region, fixed_boxes, held_objects)


def _report_risks(volumes: Volumes, directory: Path, generator: RedactionMaskGenerator) -> None:
    """Log the moments to check, and draw them from the redacted video, which exposes nobody."""
    times, tiles = volumes.times(), []
    moments = generator.risks.get_moments()
    redacted = open_source(directory / "hide.mp4") if moments else None
    for moment in moments:
        assert redacted
        index = moment.frame - volumes.start
        timestamp = format_time(times[index] - times[0])
        log.info("check hide.mp4 at %s (source frame %d): %s", timestamp, *moment[:2])
        [frame] = redacted.decode_srgb_frames(index, index + 1)
        tiles.append(draw_tile(frame.image.to_image(), moment, timestamp))
    save_sheet(tiles, directory / "hide_check.jpg")
    volumes.store.metadata.hide_moments = [(frame, reason) for frame, reason, _ in moments]


def _strip_side_data(image: av.VideoFrame) -> av.VideoFrame:
    """Copy only the pixels, since side data may contain captions or camera metadata."""
    copy = av.VideoFrame(image.width, image.height)
    for target, source in zip(get_planes(copy), get_planes(image), strict=True):
        target[:] = source
    return copy

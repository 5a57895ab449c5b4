"""Select the video and audio tracks that a player would."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from hvx.errors import HvxError
from hvx.video.packet_index import open_container

# A track with at most one frame in this many packets is a still image.
_PROBE_PACKET_COUNT = 1000


def list_video_tracks(container: InputContainer, path: Path) -> list[av.VideoStream]:
    """Return the decodable video tracks, excluding cover art."""
    decodable = (stream for stream in container.streams.video if stream.codec_context)
    tracks = [stream for stream in decodable if not stream.disposition & Disposition.attached_pic]
    if not tracks:
        raise HvxError(f"{path} has no video that FFmpeg can decode; pass a video or images")
    return tracks


def select_video_track(tracks: list[av.VideoStream], path: Path) -> av.VideoStream:
    """Return the default track, or else the first, preferring tracks that are not thumbnails."""
    if len(tracks) == 1:
        return tracks[0]
    packet_counts: Counter[int] = Counter()
    with open_container(path) as container, suppress(av.FFmpegError):
        packets = islice(container.demux(*container.streams.video), _PROBE_PACKET_COUNT)
        packet_counts.update(packet.stream_index for packet in packets if packet.size)

    def rank_track(track: av.VideoStream) -> tuple[bool, bool]:
        is_still = packet_counts[track.index] <= 1
        is_thumbnail = is_still or track.disposition & Disposition.timed_thumbnails
        return not is_thumbnail, bool(track.disposition & Disposition.default)

    return max(tracks, key=rank_track)


def list_audio_tracks(container: InputContainer) -> list[av.AudioStream]:
    """The decodable tracks, with the default one first, since some players play only the first."""
    tracks = [s for s in container.streams.audio if s.codec_context and s.codec_context.rate]
    default = max(tracks, key=lambda s: bool(s.disposition & Disposition.default), default=None)
    return sorted(tracks, key=lambda track: track is not default)

"""Write the source video of a result: a recording, or frames that were passed in memory."""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
from av.video.frame import PictureType

from hvx.video.encoding.audio import AudioEncoder
from hvx.video.encoding.encoder import FAST_X264_OPTIONS, Codec
from hvx.video.source import ColorTags

# With zerolatency, each frame yields one packet, immediately and in order.
_LOW_LATENCY = {"preset": "ultrafast", "tune": "zerolatency", "forced-idr": "1"}
# The frame size may change, so each keyframe repeats the parameter sets.
_X264 = FAST_X264_OPTIONS | {"x264-params": f"{FAST_X264_OPTIONS['x264-params']}:repeat-headers=1"}
LOSSY = Codec("libx264", "yuv420p", _LOW_LATENCY | _X264 | {"crf": "20"})
LOSSLESS = Codec("libx264rgb", "rgb24", _LOW_LATENCY | {"qp": "0"})
# Matroska is playable up to its last complete cluster, so a kill loses at most 250 ms.
_MKV_OPTIONS = {"flush_packets": "1", "cluster_time_limit": "250", "max_interleave_delta": "250000"}


class RecordingWriter:
    """Writes a video with one keyframe per second, and AAC audio unless `channel_count` is 0.

    `size` is the first frame's; a frame of another size starts a new sequence in the same track.
    """

    def __init__(
        self,
        path: Path,
        codec: Codec,
        size: tuple[int, int],
        color_tags: ColorTags,
        rate: Fraction,
        time_base: Fraction,
        channel_count: int = 0,
    ) -> None:
        self._codec, self._tags, self._rate, self._time_base = codec, color_tags, rate, time_base
        options = _MKV_OPTIONS if path.suffix == ".mkv" else {}
        self._container = output = av.open(str(path.absolute()), "w", container_options=options)
        stream = output.add_stream(codec.name, rate, dict(codec.options), time_base=time_base)
        assert isinstance(stream, av.VideoStream)
        self._stream, self._encoder = stream, self._configure_encoder(stream.codec_context, size)
        self._frame_ticks = max(round(1 / rate / time_base), 1)
        self._audio = AudioEncoder(output, "aac", channel_count) if channel_count else None
        self._keyframe_pts: int | None = None
        self.frame_count = 0
        output.start_encoding()

    def write_frame(self, image: av.VideoFrame, pts: int) -> bool:
        """Encode `image` at `pts` ticks of `time_base`, and return whether it is a keyframe."""
        if (size := (image.width, image.height)) != (self._encoder.width, self._encoder.height):
            encoder = av.CodecContext.create(self._codec.name, "w")
            assert isinstance(encoder, av.VideoCodecContext)
            encoder.options = dict(self._codec.options)
            encoder.framerate, encoder.time_base = self._rate, self._time_base
            self._encoder, self._keyframe_pts = self._configure_encoder(encoder, size), None
        if self._keyframe_pts is None or (pts - self._keyframe_pts) * self._time_base >= 1:
            self._keyframe_pts, image.pict_type, is_keyframe = pts, PictureType.I, True
        else:
            image.pict_type, is_keyframe = PictureType.NONE, False
        image.pts, image.time_base = pts, self._time_base
        for packet in self._encoder.encode(image):
            packet.stream, packet.duration = self._stream, self._frame_ticks
            self._container.mux(packet)
        self.frame_count += 1
        return is_keyframe

    def _configure_encoder(
        self, encoder: av.VideoCodecContext, size: tuple[int, int]
    ) -> av.VideoCodecContext:
        (encoder.width, encoder.height), encoder.thread_type = size, "SLICE"
        encoder.pix_fmt, encoder.color_trc = self._codec.pixel_format, self._tags.transfer
        encoder.colorspace, encoder.color_primaries = self._tags.matrix, self._tags.primaries
        return encoder

    def write_audio(self, frame: av.AudioFrame | None) -> None:
        if self._audio:
            # Audio that cannot be converted must not abort the video.
            with suppress(av.ArgumentError, av.InvalidDataError):
                self._container.mux(list(self._audio.encode_frame(frame)))

    def close(self) -> None:
        with self._container:
            self.write_audio(None)

"""Copy or transcode a time range of the source's audio tracks into an output container."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import cast

import av
import av.filter
from av.container import OutputContainer
from av.stream import Discard

from hvx.video.encoding.dropped_content import describe_stream
from hvx.video.packet_index import open_container
from hvx.video.video_file import VideoFile

# Audio before the range, which primes the decoder. The edit list hides it.
_PREROLL_SECONDS = Fraction(1, 10)
_SAMPLE_RATE = 48000
# The surround layouts that both AAC and Opus support. Any other is downmixed to stereo.
_SURROUND_LAYOUTS = {"5.1": "5.1", "5.1(side)": "5.1", "7.1": "7.1"}
_PCM_CODECS = {"u8": "pcm_s16le", "s16": "pcm_s16le", "s32": "pcm_s32le", "flt": "pcm_f32le"}

log = logging.getLogger(__name__)


def _is_lossless(context: av.AudioCodecContext) -> bool:
    # For DTS, it depends on the profile.
    return context.codec.lossless and (context.name != "dca" or "HD MA" in (context.profile or ""))


def _choose_pcm_codec(context: av.AudioCodecContext) -> str:
    """The PCM codec that represents a lossless track exactly; 24 bits for a lossy track."""
    if not (_is_lossless(context) and context.format):
        return "pcm_s24le"
    sample_format = context.format.packed.name
    if sample_format == "s32" and 0 < context.bits_per_raw_sample <= 24:
        return "pcm_s24le"
    return _PCM_CODECS.get(sample_format, "pcm_f64le")


class AudioTrackCopier:
    """Copies the source's track `stream_index`, from `start_time` on, to `stream` in `output`.

    AAC is remuxed, except to WebM, which gets Opus. Any other codec becomes PCM in MOV, with its
    sample rate and channels, and AAC in MP4, which every browser plays.
    """

    def __init__(
        self, video: VideoFile, stream_index: int, output: OutputContainer, start_time: Fraction
    ) -> None:
        self._input, self._output, self._start_time = open_container(video.path), output, start_time
        # `start_time` in the input's timestamps, and the end of the muxed audio in the output's.
        self._input_offset, self._muxed_time = video.start_time + start_time, -_PREROLL_SECONDS
        self._source = source = cast(av.AudioStream, self._input.streams[stream_index])
        if start_time > 2 and video.has_monotonic_timestamps:
            self._input.seek(int((self._input_offset - 2) * av.time_base))
        # Each track has a separate demuxer, which should skip the data of the others.
        for stream in self._input.streams:
            stream.discard = Discard.default if stream.index == stream_index else Discard.all
        context, container_format = source.codec_context, output.format.name
        self._description, self._max_channels = describe_stream(source), context.channels
        self._is_pcm = self._is_degraded = self._has_decoded = self._has_decode_error = False
        if context.name == "aac" and context.extradata and container_format != "webm":
            self.stream = output.add_stream_from_template(source)
            self._packets = self._demux_packets(min_step=1)
        else:
            layout: str | None
            if container_format == "mov":
                self._is_pcm = True
                codec, layout, rate = _choose_pcm_codec(context), context.layout.name, context.rate
            else:
                self._is_degraded = _is_lossless(context)
                codec = "libopus" if container_format == "webm" else "aac"
                layout, rate = _SURROUND_LAYOUTS.get(context.layout.name), _SAMPLE_RATE
            encoder = AudioEncoder(output, codec, context.channels, layout, rate)
            self.stream, frames = encoder.stream, chain(self._decode_frames(), [None])
            self._packets = chain.from_iterable(map(encoder.encode_frame, frames))
        self.stream.disposition = source.disposition
        if source.language:
            self.stream.metadata["language"] = source.language
        self._pending: av.Packet | None = None

    def copy_packets(self, end_time: Fraction, is_last: bool = False) -> None:
        """Mux the packets that end by `end_time`, in seconds since the source's frame 0.

        With `is_last`, also mux the packet that spans `end_time`; PCM is truncated at that sample.
        """
        end = end_time - self._start_time
        while (packet := self._pending or next(self._packets, None)) is not None:
            assert packet.pts is not None
            self._pending, packet_start = packet, packet.pts * packet.time_base
            packet_end = packet_start + (packet.duration or 0) * packet.time_base
            if packet_end > end:
                if not is_last or packet_start >= end:
                    return
                if self._is_pcm:
                    sample_count = math.ceil((end - packet_start) / packet.time_base)
                    packet = _truncate_pcm(packet, sample_count)
            self._pending, self._muxed_time, packet.stream = None, packet_end, self.stream
            self._output.mux(packet)

    def list_losses(self) -> Iterator[str]:
        """Describe what the conversion has lost so far."""
        context = self.stream.codec_context
        if self._has_decode_error and not self._has_decoded:
            yield f"{self._description}, which cannot be decoded"
            return
        if self._is_degraded:
            yield f"the lossless coding of {self._description}, now {context.codec.canonical_name}"
        if self._max_channels > context.channels:
            channels = f"the {self._max_channels} channels of {self._description}"
            yield f"{channels}, downmixed to {context.channels}"

    def close(self) -> None:
        self._input.close()

    def _demux_packets(self, min_step: int) -> Iterator[av.Packet]:
        """Yield packets from the preroll on, timed from `start_time`, until a demuxing error.

        Timestamps increase by at least `min_step`. A muxer needs 1. A decoder accepts 0, which is
        usual for TrueHD, whose packets are shorter than Matroska's millisecond.
        """
        time_base, previous = self._source.time_base, None
        assert time_base
        offset = round(self._input_offset / time_base)
        try:
            for packet in self._input.demux(self._source):
                if packet.pts is None:
                    continue
                # Timestamps restart where recordings were concatenated.
                if previous and packet.pts - offset < previous[0] + min_step:
                    offset = packet.pts - previous[0] - max(previous[1], 1)
                packet.pts = packet.dts = packet.pts - offset
                previous = packet.pts, packet.duration or 0
                if sum(previous) * time_base > -_PREROLL_SECONDS:
                    yield packet
        except av.FFmpegError:
            self._log_warning("is damaged, and ends")

    def _decode_frames(self) -> Iterator[av.AudioFrame]:
        has_warned = False
        for packet in self._demux_packets(min_step=0):
            try:
                for frame in self._source.decode(packet):
                    self._max_channels = max(self._max_channels, frame.layout.nb_channels)
                    self._has_decoded = True
                    yield frame
            except av.FFmpegError:
                self._has_decode_error = True
                # A recording, like a seek, may start in the middle of a packet.
                if self._muxed_time > 0 and not has_warned:
                    self._log_warning("is silent where it cannot be decoded, first")
                    has_warned = True

    def _log_warning(self, problem: str) -> None:
        seconds = max(float(self._start_time + self._muxed_time), 0)
        log.warning("%s: %s %s at %.1f s", self._input.name, self._description, problem, seconds)


def _truncate_pcm(packet: av.Packet, sample_count: int) -> av.Packet:
    """The first `sample_count` samples of `packet`, whose time base is one sample."""
    assert packet.duration
    result: av.Packet = av.Packet(bytes(packet)[: packet.size // packet.duration * sample_count])
    result.time_base, result.duration = packet.time_base, sample_count
    result.pts, result.dts = packet.pts, packet.dts
    return result


class AudioEncoder:
    """Encodes an audio track, from frames whose timestamps are relative to the output's start.

    Without `layout`, the track is mono if `channel_count` is 1, and otherwise stereo.
    """

    def __init__(
        self,
        output: OutputContainer,
        codec: str,
        channel_count: int,
        layout: str | None = None,
        sample_rate: int = _SAMPLE_RATE,
    ) -> None:
        layout = layout or ("mono" if channel_count == 1 else "stereo")
        self.stream = cast(av.AudioStream, output.add_stream(codec, sample_rate, layout=layout))
        self._graph: av.filter.Graph | None = None
        self._input_format: object = None
        self._sample_count = 0

    def encode_frame(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        """None flushes the encoder."""
        # A broadcast switches between stereo and 5.1, and a filter graph has a fixed input format.
        input_format = frame and (frame.sample_rate, frame.format.name, frame.layout.name)
        if input_format != self._input_format:
            yield from self._resample_and_encode(None)
            self._graph = frame and _create_resampler(frame, self.stream, self._sample_count)
            self._input_format = input_format
        yield from self._resample_and_encode(frame) if frame else self.stream.encode(None)

    def _resample_and_encode(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        if self._graph:
            self._graph.push(frame)
            for resampled in _pull_frames(self._graph):
                self._sample_count += resampled.samples
                yield from self.stream.encode(resampled)


def _pull_frames(graph: av.filter.Graph) -> Iterator[av.AudioFrame]:
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            yield cast(av.AudioFrame, graph.pull())


def _choose_downmix(source: av.AudioLayout, target: av.AudioLayout) -> tuple[str, str | None]:
    """A filter for the layouts that aresample cannot downmix; for others, a pass-through."""
    if source.nb_channels > target.nb_channels:
        if source.name.startswith("ambisonic"):
            return "pan", "mono|c0=c0"  # the omnidirectional component
        if source.nb_channels > 8:
            return "pan", "mono|c0<" + "+".join(f"c{n}" for n in range(source.nb_channels))
    return "anull", None


def _create_resampler(frame: av.AudioFrame, stream: av.AudioStream, start: int) -> av.filter.Graph:
    """To keep sync, the graph fills gaps with silence, and drops output samples before `start`."""
    graph, context = av.filter.Graph(), stream.codec_context
    assert context.format
    sync_options = (
        f"async=1:min_hard_comp=0.01:first_pts={start * frame.sample_rate // context.rate}"
    )
    output_format = f"sample_fmts={context.format.name}:channel_layouts={context.layout.name}"
    sample_format = frame.sample_rate, frame.format, frame.layout
    source = graph.add_abuffer(None, *sample_format, time_base=frame.time_base)
    downmix = graph.add(*_choose_downmix(frame.layout, context.layout))
    resample = graph.add("aresample", f"{context.rate}:{sync_options}")
    convert, sink = graph.add("aformat", output_format), graph.add("abuffersink")
    graph.link_nodes(source, downmix, resample, convert, sink).configure()
    return graph

"""Generate, damage and decode synthetic videos and label images."""

import struct
from fractions import Fraction

import av
import numpy as np

WIDTH, HEIGHT = 96, 64
ORANGE = (220, 120, 40)
OPEN_GOP = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
FAST_X265 = {"x265-params": "log-level=none:pools=none:keyint=10", "preset": "ultrafast"}


def draw_numbered_image(number, width=WIDTH, height=HEIGHT):
    """Return an asymmetric image that encodes `number` in eight black or white cells."""
    image = np.full((height, width, 3), 90, np.uint8)
    image[height // 2 :, : width // 2] = ORANGE
    for bit in range(8):
        image[: height // 4, bit * width // 8 : (bit + 1) * width // 8] = 255 * (number >> bit & 1)
    return image


def draw_numbered_images(count, width=WIDTH, height=HEIGHT):
    return [draw_numbered_image(number, width, height) for number in range(count)]


def draw_noisy_images(count):
    """Return numbered images whose lower half is noise, so that every packet is large."""
    images = np.stack(draw_numbered_images(count))
    shape = count, HEIGHT // 2, WIDTH, 3
    images[:, HEIGHT // 2 :] = np.random.default_rng(0).integers(0, 60, shape, np.uint8)
    return images


def read_frame_number(image):
    height, width = image.shape[:2]
    cells = image[height // 8, (2 * np.arange(8) + 1) * width // 16, 1] > 127
    return int(cells @ 2 ** np.arange(8))


def get_rgb_array(frame):
    return frame.pixels.permute(1, 2, 0).numpy()


def read_rgb_frame(video, number=0):
    return get_rgb_array(next(video.read(number)))


def read_frame_numbers(video, start=0, stop=None):
    return [read_frame_number(get_rgb_array(frame)) for frame in video.read(start, stop)]


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - expected).mean()


def encode_pq(light):
    """Apply the inverse PQ EOTF to linear light, where 1 is reference white."""
    y = (light * 203 / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)


def encode_hlg(light):
    """Apply the inverse HLG EOTF to linear light, where 1 is reference white."""
    scene_light = (light * 203 / 1000) ** (1 / 1.2)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)


def write_video(
    path,
    images,
    codec="libx264",
    pix_fmt="yuv420p",
    *,
    rate=25,
    times=None,
    options=None,
    muxer=None,
    metadata=None,
    matrix=None,
    setup=None,
    audio=None,
    beep_seconds=0.5,
):
    """`times` are in milliseconds. `audio` is a codec; a tone starts at `beep_seconds`."""
    time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
    times = times or range(len(images))
    with av.open(str(path), "w", container_options=muxer) as container:
        container.metadata.update(metadata or {})
        height, width = images[0].shape[:2]
        stream = container.add_stream(
            codec, rate, options, width=width, height=height, time_base=time_base
        )
        context = stream.codec_context
        context.pix_fmt, context.gop_size, context.thread_count = pix_fmt, 10, 1
        if not codec.startswith(("libx", "libsvt")):
            context.bit_rate = 2_000_000
        if setup:
            setup(stream)
        if audio:
            audio_stream = container.add_stream(audio, 48000, layout="mono")
            duration = times[-1] * time_base + 1 / Fraction(rate)
            sample_times = np.arange(round(duration * 48000)) / 48000
            wave = 0.5 * np.sin(2 * np.pi * 1000 * sample_times) * (sample_times >= beep_seconds)
            audio_frame = av.AudioFrame.from_ndarray(wave[None].astype(np.float32), "fltp", "mono")
            audio_frame.sample_rate, audio_frame.pts = 48000, 0
            container.mux(audio_stream.encode(audio_frame) + audio_stream.encode())
        for time, image in zip(times, images, strict=True):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(image), "rgb24" if image.dtype == np.uint8 else "rgb48le"
            )
            if pix_fmt != "pal8":
                is_full_range = pix_fmt.startswith(("yuvj", "gray", "rgb", "bgr"))
                frame = frame.reformat(
                    format=pix_fmt,
                    dst_colorspace=matrix,
                    dst_color_range=1 + is_full_range,
                    threads=1,
                )
            frame.pts, frame.time_base = time, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def add_container_crop(path, top, bottom, left, right, width=WIDTH, height=HEIGHT):
    """Insert a `clap` box into an H.264 MOV that has no audio, and `moov` at its end."""
    data = bytearray(path.read_bytes())
    aperture = width - left - right, 1, height - top - bottom, 1, left - right, 2, top - bottom, 2
    box = struct.pack(">I4s8i", 40, b"clap", *aperture)
    offset = data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = data.index(name, offset)
        parent_size = int.from_bytes(data[offset - 4 : offset])
        struct.pack_into(">I", data, offset - 4, parent_size + len(box))
    offset = data.index(b"avcC", offset) - 4
    path.write_bytes(data[:offset] + box + data[offset:])
    return path


def write_tracks(path, counts, default=None):
    """Write one track per frame count, numbered from 100 times its index. One frame is a JPEG."""
    with av.open(str(path), "w") as container:
        streams = []
        for number, count in enumerate(counts):
            codec, pixel_format = ("mjpeg", "yuvj420p") if count == 1 else ("libx264", "yuv420p")
            streams.append(container.add_stream(codec, 25, width=WIDTH, height=HEIGHT))
            streams[-1].codec_context.pix_fmt = pixel_format
            streams[-1].disposition = av.stream.Disposition(number == default)
        for number, (stream, count) in enumerate(zip(streams, counts, strict=True)):
            for index in range(count):
                frame = av.VideoFrame.from_ndarray(draw_numbered_image(100 * number + index))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return path


def make_color_tag_setter(matrix, primaries, transfer):
    def set_color_tags(stream):
        context = stream.codec_context
        context.colorspace, context.color_primaries = matrix, primaries
        context.color_trc, context.color_range = transfer, 1

    return set_color_tags


def decode_video(path, pixel_format="rgb24"):
    """Return the frames' times and images, decoded without hvx."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return [f.time for f in frames], [f.to_ndarray(format=pixel_format) for f in frames]


def find_beep_time(path):
    with av.open(str(path)) as container:
        for frame in container.decode(audio=0):
            if len(loud_indices := np.flatnonzero(np.abs(frame.to_ndarray()[0]) > 0.15)):
                return frame.time + loud_indices[0] / frame.sample_rate
    return None


def make_scene_labels(count=12):
    """Return labels with a hole, a two-component mask that disappears, and an empty frame."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    labels = np.zeros((count, HEIGHT, WIDTH), np.int32)
    for number, frame in enumerate(labels):
        radius = np.hypot(x - 22 - number % 20, y - 40)
        frame[(radius < 16) & (radius > 5)] = 1
        if not 4 <= number < 7:
            frame[24:, 80:] = frame[30:40, 66:74] = 3
    labels[count - 2] = 0
    return labels


def damage_packet(path, packet_index):
    """Overwrite a video packet, counted in decoding order. In MPEG-TS, remove it with its audio."""
    with av.open(str(path)) as container:
        packets = [(p.pos, bytes(p)) for p in container.demux(video=0) if p.size]
    data, (position, payload) = bytearray(path.read_bytes()), packets[packet_index]
    if path.suffix == ".ts":
        del data[position : packets[packet_index + 1][0]]
    else:
        start = data.index(payload, position)
        # An Annex B packet keeps its start code and first NAL header.
        kept_size = 5 if payload.startswith(b"\0\0\0\1") else 0
        data[start + kept_size : start + len(payload)] = b"\xff" * (len(payload) - kept_size)
    path.write_bytes(data)
    return path


def write_segments(path, segments, codec="libx264", pix_fmt="yuv420p", options=None):
    """Write one 25 fps stream from lists of images, with a new encoder for each list."""
    time_base, frame_index = Fraction(1, 25), 0
    with av.open(str(path), "w") as output:
        stream = None
        for images in segments:
            # MPEG-TS keeps the parameter sets in the packets.
            suffix = ".ts" if codec in ("libx264", "libx265", "mpeg2video") else path.suffix
            part = write_video(
                path.with_name(f"segment{suffix}"), images, codec, pix_fmt, options=options
            )
            with av.open(str(part)) as source:
                template = source.streams.video[0]
                stream = stream or output.add_stream_from_template(template, opaque=True)
                offset = round(frame_index * time_base / template.time_base) - template.start_time
                for packet in (packet for packet in source.demux() if packet.size):
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = stream
                    output.mux(packet)
            frame_index += len(images)
    return path

"""Detect missing reference frames in a raw H.264 stream, which has no timestamps to reveal them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import av

# NAL units of type 1 (slice), 5 (IDR slice) and 7 (sequence parameter set), with any nal_ref_idc.
_NAL_START = re.compile(rb"\x00\x00\x01[\x01\x21\x41\x61\x25\x45\x65\x27\x47\x67]")
_HIGH_PROFILES = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
_MAX_HEADER_BYTES = 1024


class FrameNumChecker:
    """`frame_num` increases by 1 after each reference frame (H.264, 7.4.3).

    FFmpeg conceals a gap without an error, and then drops or corrupts the rest of the GOP.
    """

    def __init__(self) -> None:
        # The width of `frame_num` in bits; 0 disables the check.
        self._bit_count = 0
        self._reference_frame_num: int | None = None

    def has_gap(self, packet: av.Packet) -> bool:
        """Whether a reference frame is missing before `packet`. Call it for every packet."""
        data = bytes(packet)
        with suppress(ValueError):
            for match in _NAL_START.finditer(data):
                header, payload = match[0][-1], data[match.end() : match.end() + _MAX_HEADER_BYTES]
                payload = payload.replace(b"\0\0\3", b"\0\0")
                bits = iter(f"{int.from_bytes(payload):0{8 * len(payload)}b}")
                if header & 31 != 7:
                    return self._check_slice(bits, header > 31, packet.is_keyframe)
                # A parameter set outside a keyframe may be the remainder of a destroyed one.
                if packet.is_keyframe:
                    self._bit_count = 0
                    self._bit_count = _read_frame_num_width(bits)
        return False

    def _check_slice(self, bits: Iterator[str], is_reference: bool, is_keyframe: bool) -> bool:
        if not self._bit_count:
            return False
        _skip_golomb_codes(bits, 3)  # first_mb_in_slice, slice_type, pic_parameter_set_id
        frame_num, previous = _read_bits(bits, self._bit_count), self._reference_frame_num
        if is_reference:
            self._reference_frame_num = frame_num
        if is_keyframe or previous is None:
            return False
        return (frame_num - previous) % 2**self._bit_count > 1


def _read_frame_num_width(bits: Iterator[str]) -> int:
    """Parse a sequence parameter set (7.3.2.1.1). Return 0 if gaps are allowed."""
    profile = _read_bits(bits, 24) >> 16
    _skip_golomb_codes(bits, 1)  # seq_parameter_set_id
    if profile in _HIGH_PROFILES:
        is_444 = _read_golomb_code(bits) == 3
        if is_444 and _read_bits(bits, 1):
            return 0  # Separate color planes change the slice header.
        _skip_golomb_codes(bits, 2)  # bit depths
        if _read_bits(bits, 2) & 1:  # seq_scaling_matrix_present_flag
            for index in range(12 if is_444 else 8):
                scale = 8 * _read_bits(bits, 1)
                for _ in range(16 if index < 6 else 64):
                    code = _read_golomb_code(bits) if scale else 0
                    scale = (scale + (code + 1) // 2 * (1 if code % 2 else -1)) % 256
    width, order_count_type = _read_golomb_code(bits) + 4, _read_golomb_code(bits)
    if order_count_type == 1:
        _read_bits(bits, 1)
        _skip_golomb_codes(bits, 2)
        _skip_golomb_codes(bits, _read_golomb_code(bits))
    # log2_max_pic_order_cnt_lsb_minus4, if present, and max_num_ref_frames
    _skip_golomb_codes(bits, 2 if order_count_type == 0 else 1)
    return 0 if _read_bits(bits, 1) or width > 16 else width


def _read_bits(bits: Iterator[str], count: int) -> int:
    """Raises `ValueError` at the end of `bits`."""
    return int("".join(islice(bits, count)), 2)


def _read_golomb_code(bits: Iterator[str]) -> int:
    zero_count = 0
    while not _read_bits(bits, 1):
        zero_count += 1
    return 2**zero_count - 1 + (zero_count and _read_bits(bits, zero_count))


def _skip_golomb_codes(bits: Iterator[str], count: int) -> None:
    for _ in range(count):
        _read_golomb_code(bits)

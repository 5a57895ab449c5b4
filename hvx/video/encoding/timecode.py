"""Format times as SMPTE timecode, which counts frames at the nominal rate, or as clock time."""

import re


def advance_timecode(timecode: str | None, frame_count: int, fps: float) -> str | None:
    """Add `frame_count` to `timecode`. As in video editors, a missing timecode counts from zero.

    >>> advance_timecode("00:00:59;28", 2, 29.97)
    '00:01:00;02'
    """
    match = re.fullmatch(r"(\d+):(\d+):(\d+)([:;.])(\d+)", timecode or "00:00:00:00")
    # QuickTime stores a timecode's rate in one byte.
    if not match or not (timecode or frame_count) or not 0 < (rate := round(fps)) < 256:
        return None
    hours, minutes, seconds, frames = map(int, match.group(1, 2, 3, 5))
    # Drop-frame timecode skips this many labels each minute, except each tenth minute.
    skipped = rate // 15 if match[4] != ":" and rate % 30 == 0 else 0
    minutes += 60 * hours
    frames += (60 * minutes + seconds) * rate - skipped * (minutes - minutes // 10) + frame_count
    ten_minutes, remainder = divmod(frames, 600 * rate - 9 * skipped)
    frames += skipped * (9 * ten_minutes + max(remainder - skipped, 0) // (60 * rate - skipped))
    seconds, frames = divmod(frames, rate)
    time = f"{seconds // 3600 % 24:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
    return f"{time}{';' if skipped else ':'}{frames:02d}"


def format_time(seconds: float) -> str:
    """Format `seconds` as `[h:]m:ss.s`, which `start=` accepts.

    >>> format_time(59.96), format_time(3725.5)
    ('1:00.0', '1:02:05.5')
    """
    minutes, tenths = divmod(round(10 * seconds), 600)
    prefix = f"{minutes // 60}:{minutes % 60:02d}" if minutes >= 60 else minutes
    return f"{prefix}:{tenths / 10:04.1f}"

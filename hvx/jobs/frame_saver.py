"""Save in-memory frames losslessly, as the source video of their result."""

import hashlib
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import av

from hvx.errors import HvxError
from hvx.jobs.clip import Clip
from hvx.jobs.result_directory import use_directory
from hvx.video.capture.writer import LOSSLESS, RecordingWriter
from hvx.video.loading import parse_rate
from hvx.video.source import ColorTags, check_frame_size

# FFmpeg's tags for RGB with sRGB's primaries and transfer function.
_SRGB = ColorTags(0, 1, 13)


def save_frames(clip: Clip) -> Path:
    """Return `<output>/<name>/<name>.mp4`. The name is a content hash, so a rerun resumes."""
    output, rate, size = Path(clip.config.output), parse_rate(clip.fps), (clip.width, clip.height)
    check_frame_size(Path("a frame"), *size)
    content_hash = hashlib.sha256(ascii((size, str(rate))).encode())
    with use_directory(output):
        staging = TemporaryDirectory(".partial", ".frames-", output)
    with staging:
        staged_path = Path(staging.name, "frames.mp4")
        writer = RecordingWriter(staged_path, LOSSLESS, size, _SRGB, rate, 1 / rate)

        def commit_video() -> Path:
            name = f"frames-{content_hash.hexdigest()[:12]}"
            (output / name).mkdir(exist_ok=True)
            path = output / name / f"{name}.mp4"
            return path if path.exists() else staged_path.replace(path)

        try:
            with closing(writer):
                for number, _, pixels in clip.read_frames(0):
                    rgb = pixels.permute(1, 2, 0).contiguous().cpu().numpy()
                    writer.write_frame(av.VideoFrame.from_ndarray(rgb, "rgb24"), number)
                    content_hash.update(rgb.data)
        except BaseException as error:
            if isinstance(error, av.FFmpegError) and error.filename == str(staged_path.absolute()):
                raise HvxError(f"cannot write in {output}: {error.strerror}; check it") from error
            # An iterator's frames cannot be read again.
            if (frame_count := writer.frame_count) and not clip.is_seekable:
                error.add_note(f"the first {frame_count} frames are saved as {commit_video()}")
            raise
        return commit_video()

"""Report the parts of a source file that a video export does not keep."""

import logging

from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

# Tags that describe the container's own encoding, and the timecode, which is reported separately.
_IGNORED_TAGS = {"compatible_brands", "encoder", "major_brand", "minor_version", "timecode"}

log = logging.getLogger(__name__)


def describe_stream(stream: Stream) -> str:
    """For example `subtitle stream 3 (subrip, eng)`, with FFmpeg's stream index."""
    codec = stream.codec_context.name if stream.codec_context else None
    details = ", ".join(text for text in (codec, stream.language) if text and text != "und")
    kind = "cover art" if stream.disposition & Disposition.attached_pic else stream.type
    return f"{kind} stream {stream.index}" + (f" ({details})" if details else "")


class LossReport:
    """Descriptions of lost `content`, which a player presents, and of lost `metadata`."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.metadata: list[str] = []

    def add_dropped_content(self, source: InputContainer, kept_indices: set[int]) -> None:
        """Add all of `source` except the streams `kept_indices`. Tag values may be private."""
        for stream in source.streams:
            if stream.type == "data":
                # QuickTime stores its timecode and its chapters as data streams.
                if "timecode" not in stream.metadata and stream.discard != Discard.all:
                    self.metadata.append(describe_stream(stream))
            elif stream.index not in kept_indices:
                self.content.append(describe_stream(stream))
        if chapter_count := len(source.chapters()):
            self.content.append(f"{chapter_count} chapter{'s' * (chapter_count > 1)}")
        if any({"title", "name"} & stream.metadata.keys() for stream in source.streams):
            self.metadata.append("track titles")
        if tag_count := len({key.lower() for key in source.metadata} - _IGNORED_TAGS):
            self.metadata.append(f"{tag_count} metadata tag{'s' * (tag_count > 1)}")

    def log_losses(self, export_name: str, source_name: str) -> None:
        """Log one line. Nearly every camera writes metadata, so its loss alone is no warning."""
        if losses := "; ".join(self.content + self.metadata):
            level = logging.WARNING if self.content else logging.INFO
            log.log(level, "%s does not keep, from %s: %s", export_name, source_name, losses)

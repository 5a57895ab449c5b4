"""A track: one person, followed without a break within one shot.

A track never changes. Each event returns a new one, and only the tracker keeps it.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from torch import Tensor

from hvx.boxes import Boxes, create_boxes, get_box_centers, get_box_sizes
from hvx.tracking.keyframes import KeyFrame

# How many of the latest sightings say where a person is going, and how they look.
RECENT = 3
# A window follows a shrinking mask slowly, since the rest of the person may only be hidden.
_SHRINK = 0.8


class Status(StrEnum):
    """tentative → visible ⇄ hidden, and any of them → ended or withdrawn."""

    TENTATIVE = "tentative"  # only the detector has seen them, and not surely enough for a mask
    VISIBLE = "visible"
    HIDDEN = "hidden"
    ENDED = "ended"
    WITHDRAWN = "withdrawn"  # it was no person, and its masks do not count


@dataclass(frozen=True)
class Track:
    """What is known of one person.

    Attributes:
        number: unique in the video.
        given: the id in the user's detections, or -1.
        keys: its recent key frames, in the order in which they were followed.
        frames, boxes: the recent frames on which the person was seen, and where.
        memories: the mask model's, of the prompted frame and then of the latest key frames.
        prompted: the area of the mask that began those memories, in pixels.
        stride: frames until the next key frame, if they move; 0 for the usual.
        evidence: the log odds that it is on a person now, from the detector's recent looks.
        support: all the evidence that there has been for it, and none of that against.
        confirmed: the last frame on which a look spoke for it.
        done: the last frame whose mask has been made, if any.
    """

    number: int
    status: Status = Status.TENTATIVE
    given: int = -1
    keys: list[KeyFrame] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    boxes: list[Boxes] = field(default_factory=list)
    memories: list[Tensor] = field(default_factory=list)
    prompted: float = 0
    stride: int = 0
    evidence: float = 0
    support: float = 0
    confirmed: int = -1
    done: int = -1

    @property
    def followed(self) -> bool:
        return self.status in (Status.VISIBLE, Status.HIDDEN)

    @property
    def shown(self) -> list[KeyFrame]:
        """Those of its key frames on which the person can be seen."""
        return [key for key in self.keys if key.box is not None]

    def expected_box(self, frame: int) -> Boxes:
        """Return where the person should be if they keep their speed, with room for doubt."""
        recent = np.stack(self.boxes[-RECENT:])
        size = (get_box_sizes(recent) * _SHRINK ** np.arange(len(recent))[::-1, None]).max(0)
        shift = np.zeros(2)
        if len(recent) > 1:
            steps = (frame - self.frames[-1]) / (self.frames[-1] - self.frames[-len(recent)])
            shift = (get_box_centers(recent[-1]) - get_box_centers(recent[0])) * steps
            shift = shift.clip(-size.max(), size.max())
        return create_boxes(get_box_centers(recent[-1]) + 0.75 * shift, size + 0.5 * np.abs(shift))

    def at(self, frame: int, box: Boxes) -> "Track":
        """The person was seen in a box. It replaces one on the same frame."""
        kept = len(self.frames) - (self.frames[-1:] == [frame])
        return replace(self, frames=[*self.frames[:kept], frame], boxes=[*self.boxes[:kept], box])

    def weighed(self, frame: int, evidence: float, most: float) -> "Track":
        """A look of the detector has added evidence, or taken some."""
        track = replace(self, evidence=min(self.evidence + evidence, most))
        if evidence <= 0:
            return track
        return replace(track, support=self.support + evidence, confirmed=frame)

    def begun(self, key: KeyFrame) -> "Track":
        """A prompted key frame replaces all that the mask model remembers of the person."""
        assert key.memory is not None
        track = replace(self, frames=[], boxes=[]) if self.status == Status.TENTATIVE else self
        return replace(track.advanced(key, 1), memories=[key.memory], prompted=key.area)

    def advanced(self, key: KeyFrame, slots: int) -> "Track":
        """Add a key frame, in place of one on the same frame, and keep `slots` memories."""
        keys = [*(old for old in self.keys if old.frame != key.frame), key]
        if key.box is None:
            return replace(self, keys=keys, status=Status.HIDDEN)
        memories = self.memories
        if key.memory is not None:
            memories = [*memories[:1], key.memory, *memories[1:]][:slots]
        track = self.at(key.frame, key.box)
        return replace(track, keys=keys, memories=memories, status=Status.VISIBLE)

    def preceded(self, earlier: list[KeyFrame]) -> "Track":
        """Add key frames from before its first, the latest first."""
        shown = [(key.frame, key.box) for key in earlier[::-1] if key.box is not None]
        frames, boxes = [frame for frame, _ in shown], [box for _, box in shown]
        keys = earlier[::-1] + self.keys
        return replace(self, keys=keys, frames=frames + self.frames, boxes=boxes + self.boxes)

    def revised(self, key: KeyFrame) -> "Track":
        """Put a better key frame in place of an earlier one. Both show the person."""
        assert key.box is not None
        keys = [key if old.frame == key.frame else old for old in self.keys]
        seen = zip(self.frames, self.boxes, strict=True)
        return replace(self, keys=keys, boxes=[key.box if n == key.frame else b for n, b in seen])

    def ended(self, real: bool = True) -> "Track":
        real = real and self.status != Status.TENTATIVE
        return replace(self, status=Status.ENDED if real else Status.WITHDRAWN)

    def retracted(self) -> "Track":
        """Take back the key frames since the detector last spoke for it, as far as they can be."""
        last = max(self.confirmed, self.done)
        keys = [key for key in self.keys if key.frame <= last] or self.keys[:1]
        count = max(sum(frame <= last for frame in self.frames), 1)
        return replace(self, keys=keys, frames=self.frames[:count], boxes=self.boxes[:count])

    def since(self, frame: int) -> "Track":
        """Forget what came before a frame, and the memories that will not be read again."""
        keys = [key for key in self.keys if key.frame >= frame] or self.keys[-1:]
        past = len(keys) - self.followed
        keys = [replace(key, memory=None) for key in keys[:past]] + keys[past:]
        count = max(sum(n >= frame for n in self.frames), RECENT)
        track = replace(self, keys=keys, frames=self.frames[-count:], boxes=self.boxes[-count:])
        return track if self.followed else replace(track, memories=[])

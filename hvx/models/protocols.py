"""The interfaces of the three networks.

Images and crops are (B, 3, H, W) in [0, 1], and points and boxes are in normalized coordinates.
Batch rows are independent. A mask model's `segment_*` methods are captured as CUDA graphs, so they
must not synchronize with the host.
"""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

# The labels of a prompt's points.
OUTSIDE, INSIDE, TOP_LEFT, BOTTOM_RIGHT = 0, 1, 2, 3
# The numbers of hint points that accompany a prior: inside, then outside.
HINT_COUNTS = (6, 3)


class Proposals(NamedTuple):
    """Q candidate people in each of B images.

    Attributes:
        boxes: (B, Q, 4).
        scores: (B, Q), on DETR's scale: above 0.9 for most real people, and 0.5 if uncertain.
        masks: (B, Q, h, w) over the whole image, positive on the person; h and w may be 0.
    """

    boxes: Tensor
    scores: Tensor
    masks: Tensor


class ObjectProposals(NamedTuple):
    """The fields of `Proposals`, and each box's (B, Q) score as a held or worn object."""

    boxes: Tensor
    scores: Tensor
    masks: Tensor
    object_scores: Tensor


class Segments(NamedTuple):
    """One person in each of B crops.

    Attributes:
        logits: (B, H/4, W/4), positive inside; all negative if the person is absent.
        confidence: (B,) the model's predicted IoU.
        memory: (B, ...), which only the model that made it can read.
        appearance: (B, D) unit vectors, pooled from the model's image features.
    """

    logits: Tensor
    confidence: Tensor
    memory: Tensor
    appearance: Tensor


class MaskCandidates(NamedTuple):
    """K alternative masks for one prompt, in each of B crops.

    Attributes:
        logits: (B, K, H/4, W/4), positive inside.
        confidence: (B, K) the model's predicted IoUs.
    """

    logits: Tensor
    confidence: Tensor


class Detector(Protocol):
    """Detects people. It is `static` if a call never synchronizes with the host."""

    static: bool

    def get_input_size(self, width: int, height: int, pixels: float) -> tuple[int, int]:
        """Return the network's input height and width for an image, with about `pixels` pixels."""

    def __call__(self, images: Tensor) -> Proposals: ...


@runtime_checkable
class ObjectDetector(Protocol):
    """An optional method of a `Detector`, which costs no more than a call."""

    def detect_with_objects(self, images: Tensor) -> ObjectProposals: ...


class FaceDetector(Protocol):
    def __call__(self, frames: Tensor) -> list[Tensor]:
        """Return (N, 5) boxes in pixels and scores, for each of (B, 3, H, W) uint8 frames."""


class MaskModel(Protocol):
    """Segments one person in each crop."""

    def segment_from_points(
        self, crops: Tensor, points: Tensor, labels: Tensor, prior: Tensor | None = None
    ) -> Segments:
        """Segment from (B, P, 2) points with (B, P) labels.

        With a (B, H/4, W/4) `prior`, as in `score_prior_agreement`, the first two points are a box.
        Any others are hints, in the order and numbers of `HINT_COUNTS`.
        """

    def segment_from_memories(self, crops: Tensor, memories: Tensor) -> Segments:
        """Segment from (B, M, ...) `memories`: the prompted frame's, then the nearest frames'."""

    def predict_candidates(
        self, crops: Tensor, points: Tensor, labels: Tensor, logits: Tensor | None = None
    ) -> MaskCandidates:
        """Return the candidate masks for `points`, refining the (B, H/4, W/4) `logits` if any."""

    def encode_masks(self, crops: Tensor, logits: Tensor) -> Segments:
        """Encode existing masks, as (B, H/4, W/4) `logits`, into memories."""


class Embedder(Protocol):
    """Embeds appearance. It runs on every keyframe, and must not synchronize with the host."""

    def __call__(self, crops: Tensor, masks: Tensor) -> Tensor:
        """Return (B, D) unit vectors for the people in (B, H, W) masks, from 0 to 1."""

"""The settings that affect masks. Their values, units and meanings are in conf/pipeline.yaml."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from hvx.errors import HvxError

# conf/ is inside the package in a wheel, and next to it in a checkout.
_PACKAGE = Path(__file__).parents[1]
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass
class DetectorSettings:
    model: str | None = MISSING
    size: int = MISSING
    tiles: int = MISSING
    turns: bool = MISSING
    min_score: float = MISSING
    interval: float = MISSING
    max_interval: float = MISSING
    key_frames: int | None = MISSING
    stir: int = MISSING
    faint: float = MISSING
    likely: float = MISSING
    certain: float = MISSING
    match: float = MISSING
    duplicate: float = MISSING
    close_up: float = MISSING
    small: float = MISSING
    zoom: float | None = MISSING
    turned_scale: float = MISSING
    turned_overlap: float = MISSING


@dataclass
class KeyFrameSettings:
    model: str | None = MISSING
    size: list[int] = MISSING
    margin: float = MISSING
    memories: int = MISSING
    crowd: int | None = MISSING
    stride: int = MISSING
    max_gap: int = MISSING
    deformation: float = MISSING
    easy: float = MISSING
    change: float = MISSING
    disagreement: float = MISSING
    crowd_scale: float = MISSING
    prominent: float = MISSING
    bias: float = MISSING
    speck: float = MISSING
    wider: float = MISSING
    likeness_near: float = MISSING
    likeness_far: float = MISSING
    least: float = MISSING
    back: float = MISSING
    covered: float = MISSING


@dataclass
class TrackingSettings:
    start: float = MISSING
    size: float = MISSING
    enough: float = MISSING
    confirm: float = MISSING
    most: float = MISSING
    miss: float = MISSING
    sure: float = MISSING
    shrunk: float = MISSING
    patience: float = MISSING
    reach: int = MISSING
    same: float = MISSING
    claimed: float = MISSING
    mend: float = MISSING
    misfit: float = MISSING
    unfit: float = MISSING
    gain: float = MISSING
    outgrown: float = MISSING
    doubtful: float = MISSING
    still: float = MISSING
    frozen: float = MISSING
    alive: float = MISSING


@dataclass
class ReidSettings:
    views: int = MISSING
    good_view: float = MISSING
    clear: float = MISSING
    strangers: float = MISSING
    beside: float = MISSING
    near: float = MISSING
    soon: float = MISSING
    late: float = MISSING
    long: float = MISSING
    unsettled: float = MISSING
    handover: int = MISSING


@dataclass
class ShotSettings:
    min_cut_distance: float = MISSING
    min_cut_distance_ratio: float = MISSING
    min_contrast: float = MISSING
    max_dissolve_residual_fraction: float = MISSING


@dataclass
class ClusterSettings:
    max_missed_frames: int = MISSING
    min_detections: int = MISSING
    idle_stride_passes: int = MISSING
    min_iou: float = MISSING
    low_score_min_iou: float = MISSING
    color_weight: float = MISSING
    min_match_score: float = MISSING
    color_update_fraction: float = MISSING


@dataclass
class TemplateSettings:
    bank: str | None = MISSING
    share: float = MISSING
    iterations: int = MISSING
    kappa: list[float] = MISSING
    log_odds_weight: float = MISSING


@dataclass
class PropagateSettings:
    size: list[int] = MISSING
    margin_fraction: float = MISSING
    learned: bool = MISSING
    rigid: bool = MISSING
    iterations: int = MISSING
    color: float = MISSING
    trust: float = MISSING
    color_memory: float = MISSING
    motion: float = MISSING


@dataclass
class LevelSetSettings:
    width_pixels: float = MISSING
    magnitude: float = MISSING
    direction: float = MISSING
    step_size: float = MISSING


@dataclass
class SmoothSettings:
    iterations: int = MISSING
    steps: int = MISSING
    messages: float = MISSING
    tolerance_pixels: float = MISSING


@dataclass
class FollowSettings:
    min_height: float = MISSING
    top: int | None = MISSING
    region: list[float] | None = MISSING


@dataclass
class Settings:
    seed: int = MISSING
    int8: bool = MISSING
    detector: DetectorSettings = MISSING
    keyframes: KeyFrameSettings = MISSING
    tracking: TrackingSettings = MISSING
    reid: ReidSettings = MISSING
    shots: ShotSettings = MISSING
    clusters: ClusterSettings = MISSING
    templates: TemplateSettings = MISSING
    propagate: PropagateSettings = MISSING
    level_set: LevelSetSettings = MISSING
    smooth: SmoothSettings = MISSING
    follow: FollowSettings = MISSING
    edges: float = MISSING
    same_person: float = MISSING

    def __post_init__(self) -> None:
        for constraint, (is_valid, keys) in _CONSTRAINTS.items():
            for key in keys.split():
                value = attrgetter(key)(self)
                if value is not None and not is_valid(value):
                    raise HvxError(f"{key}={value} is invalid; it must be {constraint}")
        if self.level_set.step_size * self.level_set.magnitude > 0.25:
            raise HvxError("level_set.step_size × level_set.magnitude is unstable above 0.25")


def _make_size_predicate(multiple: int) -> Callable[[Any], bool]:
    return lambda size: len(size) == 2 and all(0 < n <= 2048 and n % multiple == 0 for n in size)


# Constraint -> (its predicate, the space-separated keys that it applies to).
_CONSTRAINTS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "0 or more": (
        lambda value: 0 <= value < float("inf"),
        "detector.interval detector.max_interval detector.stir keyframes.margin "
        "keyframes.prominent keyframes.wider tracking.size tracking.enough tracking.unfit "
        "tracking.still tracking.frozen tracking.alive tracking.confirm tracking.miss "
        "tracking.patience tracking.reach tracking.misfit tracking.gain reid.clear reid.near "
        "reid.late reid.unsettled reid.handover shots.min_cut_distance_ratio "
        "clusters.color_weight clusters.min_match_score templates.iterations "
        "templates.log_odds_weight propagate.margin_fraction propagate.iterations propagate.color "
        "propagate.motion level_set.magnitude level_set.direction smooth.iterations smooth.steps "
        "smooth.messages smooth.tolerance_pixels follow.min_height edges same_person",
    ),
    "above 0": (
        lambda value: 0 < value < float("inf"),
        "detector.key_frames detector.small detector.close_up keyframes.crowd tracking.start "
        "tracking.most tracking.outgrown reid.views reid.soon reid.long clusters.min_detections "
        "clusters.idle_stride_passes templates.share propagate.color_memory "
        "level_set.width_pixels level_set.step_size follow.top",
    ),
    "from 0 to 1": (
        lambda value: 0 <= value <= 1,
        "detector.min_score detector.likely detector.certain detector.match detector.duplicate "
        "detector.turned_overlap keyframes.easy keyframes.deformation keyframes.change "
        "keyframes.disagreement keyframes.speck keyframes.likeness_near keyframes.likeness_far "
        "keyframes.least keyframes.back keyframes.covered tracking.doubtful tracking.sure "
        "tracking.shrunk tracking.same tracking.claimed tracking.mend reid.good_view "
        "reid.strangers reid.beside shots.min_cut_distance shots.min_contrast "
        "shots.max_dissolve_residual_fraction clusters.min_iou clusters.low_score_min_iou "
        "clusters.color_update_fraction propagate.trust",
    ),
    "from 0.01 to 0.9": (lambda value: 0.01 <= value <= 0.9, "detector.faint"),
    "from 0.25 to 1": (
        lambda value: 0.25 <= value <= 1,
        "detector.turned_scale keyframes.crowd_scale",
    ),
    "from 1 to 2": (lambda value: 1 <= value <= 2, "detector.zoom"),
    "from -8 to 8": (lambda value: -8 <= value <= 8, "keyframes.bias"),
    "from 1 to 7": (lambda value: 1 <= value <= 7, "detector.tiles keyframes.memories"),
    "from 1 to 32": (
        lambda value: 1 <= value <= 32,
        "keyframes.stride keyframes.max_gap clusters.max_missed_frames",
    ),
    "from 32 to 2048": (lambda value: 32 <= value <= 2048, "detector.size"),
    "a height and a width, multiples of 32 up to 2048": (
        _make_size_predicate(32),
        "keyframes.size",
    ),
    "a height and a width, multiples of 8 up to 2048": (_make_size_predicate(8), "propagate.size"),
    "four numbers": (lambda value: len(value) == 4, "templates.kappa"),
    "[left, top, right, bottom], as fractions of the frame from 0 to 1": (
        lambda box: len(box) == 4 and 0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1,
        "follow.region",
    ),
}

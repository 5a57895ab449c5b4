"""The settings of corrections. They are not in a result's identity. See conf/config.yaml."""

from dataclasses import dataclass

from omegaconf import MISSING

from hvx.errors import HvxError


@dataclass
class CorrectionSettings:
    min_click_depth_fraction: float = MISSING
    override_logit: float = MISSING
    outline_override_logit: float = MISSING
    min_part_width_fraction: float = MISSING
    max_growth_ratio: float = MISSING
    max_shift_fraction: float = MISSING
    search_height_fractions: list[float] = MISSING
    outline_radius_frames: int = MISSING
    lost_timeout_seconds: float = MISSING

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            numbers = value if isinstance(value, list) else [value]
            if not numbers or not all(0 <= number < float("inf") for number in numbers):
                raise HvxError(f"corrections.{key}={value} is invalid; it must be 0 or more")

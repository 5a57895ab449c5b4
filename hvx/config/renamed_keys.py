"""Config keys that were renamed after 0.2.0. hvx/jobs/migration.py applies this to results."""

from hvx.errors import HvxError

RENAMED_KEYS = {
    "shots.unrelated": "shots.min_cut_distance",
    "shots.sudden": "shots.min_cut_distance_ratio",
    "shots.blank": "shots.min_contrast",
    "shots.blended": "shots.max_dissolve_residual_fraction",
    "clusters.longest_miss": "clusters.max_missed_frames",
    "clusters.fewest": "clusters.min_detections",
    "clusters.skip": "clusters.idle_stride_passes",
    "clusters.touch": "clusters.min_iou",
    "clusters.faint_touch": "clusters.low_score_min_iou",
    "clusters.colors": "clusters.color_weight",
    "clusters.match": "clusters.min_match_score",
    "clusters.forget": "clusters.color_update_fraction",
    "templates.weight": "templates.log_odds_weight",
    "propagate.margin": "propagate.margin_fraction",
    "level_set.width": "level_set.width_pixels",
    "level_set.step": "level_set.step_size",
    "smooth.tolerance": "smooth.tolerance_pixels",
    "corrections.central": "corrections.min_click_depth_fraction",
    "corrections.sure": "corrections.override_logit",
    "corrections.surer": "corrections.outline_override_logit",
    "corrections.rim": "corrections.max_shift_fraction",
    "corrections.sliver": "corrections.min_part_width_fraction",
    "corrections.growth": "corrections.max_growth_ratio",
    "corrections.views": "corrections.search_height_fractions",
    "corrections.reach": "corrections.outline_radius_frames",
    "corrections.patience": "corrections.lost_timeout_seconds",
}


def reject_renamed_key(key: str) -> None:
    if key in RENAMED_KEYS:
        raise HvxError(f"{key} was renamed; use {RENAMED_KEYS[key]}")

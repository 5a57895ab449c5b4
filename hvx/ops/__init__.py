"""Batched, differentiable tensor functions that implement the paper's equations.

Φ (`phi`) is a signed distance in pixels, positive inside. Images are (..., 3, H, W) in [0, 1].
"""

from hvx.ops.color import color_bins, color_log_ratio, color_models, look_up
from hvx.ops.crops import mask_boxes, resample
from hvx.ops.distance import distance_to, redistance, signed_distance
from hvx.ops.flow import optical_flow
from hvx.ops.level_set import Energy, evolve, log_likelihood
from hvx.ops.matting import matte
from hvx.ops.motion import Motion, measure_motion
from hvx.ops.priors import inward_direction, log_prior
from hvx.ops.registration import register
from hvx.ops.templates import probabilistic_template, score_templates
from hvx.ops.temporal import registered_neighbours, temporal_messages
from hvx.ops.volume import propagate, refine
from hvx.ops.warp import backward_warp, forward_warp

__all__ = [
    "Energy",
    "Motion",
    "backward_warp",
    "color_bins",
    "color_log_ratio",
    "color_models",
    "distance_to",
    "evolve",
    "forward_warp",
    "inward_direction",
    "log_likelihood",
    "log_prior",
    "look_up",
    "mask_boxes",
    "matte",
    "measure_motion",
    "optical_flow",
    "probabilistic_template",
    "propagate",
    "redistance",
    "refine",
    "register",
    "registered_neighbours",
    "resample",
    "score_templates",
    "signed_distance",
    "temporal_messages",
]

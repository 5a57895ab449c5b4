"""Stages 3 and 4 on a packed volume, with the propagator that the settings select."""

from bisect import bisect
from collections.abc import Iterator
from itertools import batched, pairwise

import numpy as np
import torch
from torch import Tensor

from hvx.boxes import Rois, compute_rois
from hvx.ops import Energy, measure_motion, optical_flow, redistance
from hvx.ops.bottom_up import evolve_with_messages, smooth_volume
from hvx.propagation.learned import propagate_with_network
from hvx.propagation.level_set import propagate_with_level_sets
from hvx.propagation.packed_volume import PackedVolume
from hvx.propagation.protocol import PropagationResult, Propagator
from hvx.runtime.chunks import Chunk
from hvx.runtime.crops import upload_tensor
from hvx.runtime.device_dispatch import wrap_for_device
from hvx.settings.pipeline import Settings
from hvx.tracking.intervals import Interval
from hvx.tracking.keyframes import KeyFrame, logits_in


def energy_of(settings: Settings) -> Energy:
    config, temporal = settings.level_set, settings.smooth.messages
    precisions = config.magnitude, config.direction, temporal
    return Energy(config.width_pixels, *precisions, step=config.step_size)


def batch_intervals(intervals: list[Interval], max_rows: int) -> Iterator[list[Interval]]:
    """Group intervals into batches of at most `max_rows` frames, or of one longer interval."""
    batch, row_count = list[Interval](), 0
    for interval in intervals:
        if batch and row_count + len(interval.frames) > max_rows:
            yield batch
            batch, row_count = [], 0
        batch.append(interval)
        row_count += len(interval.frames)
    if batch:
        yield batch


def compute_keyframe_level_sets(
    keyframes: list[KeyFrame], chunk: Chunk, settings: Settings
) -> tuple[list[Rois], list[Tensor]]:
    """Return crop boxes and level sets for `keyframes`, in the format of propagated frames.

    Edge snapping moves the steeper logits less, so their contour would jump at each keyframe.
    """
    config, crop_boxes, phi = settings.propagate, list[Rois](), list[Tensor]()
    for batch in map(list, batched(keyframes, chunk.batch_size)):
        boxes = np.array([keyframe.box for keyframe in batch])
        rois = compute_rois(boxes, config.margin_fraction, config.size, chunk.size)
        logits = logits_in(batch, rois, config.size, chunk.frames[0].device)
        crop_boxes.extend(rois)
        phi.extend(redistance(logits, energy_of(settings).band))
    return crop_boxes, phi


def propagate_masks(volume: PackedVolume, settings: Settings) -> PropagationResult:
    """Stage 3: compute a level set for every row from the keyframes."""
    config, flow = settings.propagate, wrap_for_device(optical_flow)
    propagator: Propagator = propagate_with_network if config.learned else propagate_with_level_sets
    motion = measure_motion(volume.crops, color=not config.rigid, flow=flow)
    return propagator(volume, motion, config, energy_of(settings))


def compute_gap_uncertainties(volume: PackedVolume, result: PropagationResult) -> list[float]:
    """Return an uncertainty from 0 to 1 for each gap between two keyframes, in row order."""
    starts, pairs = volume.start_rows, pairwise(volume.keyframe_rows)
    gaps = [(a, b) for a, b in pairs if bisect(starts, a) == bisect(starts, b)]
    return result.compute_uncertainties(gaps)


def smooth_level_sets(
    volume: PackedVolume, result: PropagationResult, rows: list[int], settings: Settings
) -> Tensor:
    """Stage 4: return the level sets of `rows` after message passing, with other rows fixed."""
    free_rows = upload_tensor(torch.tensor(rows, dtype=torch.long), volume.crops.device)
    config, schedule, evidence = settings.smooth, volume.schedule, result.evidence
    if not (config.iterations and rows):
        return result.phi[free_rows]
    if settings.keyframes.model is None:
        # A probabilistic template is a soft constraint, so its log odds add to the evidence.
        weight = settings.templates.log_odds_weight
        evidence = evidence.index_add(0, schedule.keyframes, volume.keyframe_logits, alpha=weight)
    inputs = result.phi, evidence, result.motion, schedule.has_neighbor, free_rows
    options = config.iterations, config.steps, energy_of(settings), settings.propagate.rigid
    step = wrap_for_device(evolve_with_messages)
    return smooth_volume(*inputs, *options, config.tolerance_pixels, step)[free_rows]

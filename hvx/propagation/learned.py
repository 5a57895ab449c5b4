"""The learned propagator: the interpolation network predicts all rows independently."""

import torch

from hvx.ops import Energy, Motion, evolve, redistance
from hvx.propagation.cues import compute_flow_to_keyframes, pair_with_keyframes
from hvx.propagation.interpolation_network import compute_expected_error, predict_log_odds
from hvx.propagation.packed_volume import PackedVolume
from hvx.propagation.protocol import Gap, PropagationResult
from hvx.runtime.device_dispatch import wrap_for_device
from hvx.runtime.hardware import choose_network_dtype
from hvx.settings.pipeline import PropagateSettings

# The expected error over a gap, in mask areas, at which its uncertainty is 1.
_MAX_GAP_ERROR = 5


def propagate_with_network(
    volume: PackedVolume, motion: Motion, config: PropagateSettings, energy: Energy
) -> PropagationResult:
    crops, rows = volume.crops, volume.schedule.keyframes
    pairs = pair_with_keyframes(len(crops), volume.keyframe_rows, volume.start_rows, crops.device)
    keyframe_phi = redistance(volume.keyframe_logits, energy.band)
    phi = torch.empty_like(crops[:, 0]).index_copy_(0, rows, keyframe_phi)
    evidence = phi.clone()
    if len(pairs.rows):
        keyframes = torch.cat([crops[rows], keyframe_phi[:, None]], 1)
        flow, dtype = compute_flow_to_keyframes(motion, pairs), choose_network_dtype(crops.device)
        log_odds = predict_log_odds(crops, keyframes, pairs, flow, dtype, volume.batch_size)
        initial_phi = redistance(log_odds, energy.band)
        phi[pairs.rows] = wrap_for_device(evolve)(initial_phi, log_odds, config.iterations, energy)
        evidence[pairs.rows] = log_odds

    def compute_uncertainties(gaps: list[Gap]) -> list[float]:
        # Errors are summed, because another keyframe would reduce all of them. An empty keyframe
        # has an error of 1, and only the mask model can determine where the person disappears.
        errors = compute_expected_error(evidence).tolist()
        return [
            1.0 if 1 in (errors[a], errors[b]) else min(sum(errors[a + 1 : b]) / _MAX_GAP_ERROR, 1)
            for a, b in gaps
        ]

    return PropagationResult(phi, evidence, motion, compute_uncertainties)

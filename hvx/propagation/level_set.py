"""The paper's propagator: warp and evolve level sets frame by frame, forward and backward."""

import torch
from torch import Tensor

from hvx.ops import Energy, Motion, bottom_up, redistance
from hvx.propagation.packed_volume import PackedVolume
from hvx.propagation.protocol import Gap, PropagationResult
from hvx.runtime.device_dispatch import wrap_for_device
from hvx.settings.pipeline import PropagateSettings


def propagate_with_level_sets(
    volume: PackedVolume, motion: Motion, config: PropagateSettings, energy: Energy
) -> PropagationResult:
    schedule, logits = volume.schedule, volume.keyframe_logits
    inside, step = logits.sigmoid(), wrap_for_device(bottom_up.advance_level_sets)
    color = bottom_up.compute_color_evidence(volume.crops, inside, schedule, config.color_memory)
    color *= config.color

    def propagate_fields(fields: Tensor, cue: Tensor, iterations: int) -> Tensor:
        return bottom_up.propagate_keyframes(
            fields, cue, motion, schedule, iterations, energy, config.motion, config.rigid, step
        )

    evidence = color
    if config.trust:
        # Subtract the keyframe's warped color log odds, so that only the residual drives Φ.
        evidence = color - config.trust * propagate_fields(color[schedule.keyframes], color, 0)
    phi = propagate_fields(redistance(logits, energy.band), evidence, config.iterations)

    def compute_uncertainties(gaps: list[Gap]) -> list[float]:
        """Return the larger of the two directions' disagreement and the drop in color posterior.

        Both directions can agree and be wrong, as during a brief occlusion.
        """
        masks = (phi[:, ::2, ::2] > 0).float()
        fit = (masks * color[:, ::2, ::2].sigmoid()).sum((1, 2)) / masks.sum((1, 2)).clamp(min=1)
        disagreement = bottom_up.measure_disagreement(phi, motion, schedule.meeting_frames)
        values = torch.cat([fit, disagreement]).tolist()  # one host sync for both
        return [
            max(value, min(values[a], values[b]) - min(values[a : b + 1]))
            for (a, b), value in zip(gaps, values[len(fit) :], strict=True)
        ]

    return PropagationResult(phi, evidence, motion, compute_uncertainties)

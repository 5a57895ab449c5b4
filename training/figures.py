"""An articulated figure of tapered capsules, posed in 3D and projected orthographically.

The unit of length is the figure's standing height, with y downward. Time runs from 0 to 1 between
two keyframes.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from training.matte_clips import sample_log_uniform

SKIN, HAIR, TOP, BOTTOM, SHOES, BAG = range(6)


class Figure(NamedTuple):
    """P capsules at T times. The last capsule is a bag, which a mask may exclude.

    Attributes:
        ends: (T, P, 2, 3), the x, y and z (toward the camera) of both ends.
        radii: (P, 2), at those ends.
        materials: (P,).
        yaw: (T,), the rotation about y in radians, which shifts the texture coordinates.
    """

    ends: NDArray
    radii: NDArray
    materials: NDArray
    yaw: NDArray


def sample_figure(rng: Generator, times: NDArray, speed: float) -> Figure:
    """Sample a figure whose joints oscillate at about `speed` radians per unit of time."""
    is_dynamic = rng.random() < 0.4

    def sample_swing(mean: float, std: float, amplitude: float) -> NDArray:
        phase = rng.uniform(0, 2 * np.pi) + speed * rng.uniform(0.5, 1.3) * times
        return rng.normal(mean, std) + amplitude * rng.uniform(0.3, 1) * np.sin(phase)

    def make_bone(length: float, forward: NDArray, lateral: NDArray) -> NDArray:
        planar = np.cos(lateral)
        direction = [np.sin(lateral), planar * np.cos(forward), planar * np.sin(forward)]
        return length * np.stack(direction, 1)

    def choose_value(probability: float, first: float, second: float) -> float:
        return first if rng.random() < probability else second

    pelvis = np.zeros((len(times), 3))
    lean = sample_swing(-0.1, 0.1 + 0.4 * is_dynamic, 0.1 + 0.3 * is_dynamic)
    tilt = sample_swing(0, 0.05, 0.1 + 0.2 * is_dynamic)
    chest = pelvis - make_bone(rng.uniform(0.2, 0.27), lean, tilt)
    neck_length, nod = rng.uniform(0.12, 0.16), sample_swing(0, 0.2, 0.3)
    head = chest - make_bone(neck_length, lean + nod, sample_swing(0, 0.1, 0.2))
    head_radius, width_scale = rng.uniform(0.045, 0.065), rng.uniform(0.8, 1.3)
    up, chin = np.array([0, -1, 0]), head + np.array([0, 0.02, 0.012])
    crown = head + 0.025 * up + [0, 0, -0.018]
    hair_length = choose_value(0.35, rng.uniform(0.06, 0.2), 0.02)
    hair = make_bone(hair_length, sample_swing(-0.3, 0.1, 0.3), tilt)
    hem_length = choose_value(0.25, rng.uniform(0.1, 0.35), 0.01)
    hem = make_bone(hem_length, sample_swing(0, 0.1, 0.3), tilt)
    flare = 0.07 + rng.uniform(0.1, 0.35) * np.linalg.norm(hem[0])
    parts = [
        (chest, pelvis + 0.03 * up, 0.07 * width_scale, 0.068 * width_scale, TOP),
        (chest, head, 0.032, 0.028, SKIN),
        (head + 0.015 * up, chin, head_radius, 0.8 * head_radius, SKIN),
        (crown, crown + hair, head_radius * rng.uniform(0.9, 1.25), head_radius * 0.9, HAIR),
        (pelvis, pelvis + hem, 0.068 * width_scale, flare, choose_value(0.5, TOP, BOTTOM)),
    ]
    sleeve, cuff = [(TOP, TOP), (TOP, TOP), (TOP, SKIN), (SKIN, SKIN)][rng.integers(4)]
    shin = choose_value(0.7, BOTTOM, SKIN)
    arm = width_scale * sample_log_uniform(rng, 0.022, 0.04)
    leg = width_scale * sample_log_uniform(rng, 0.036, 0.055)
    for side in (-1, 1):
        outward = np.array([side * width_scale, 0, 0])
        shoulder, hip = chest + 0.08 * outward + 0.02 * up, pelvis + 0.042 * outward
        lift = sample_swing(0, 0.25 + 0.7 * is_dynamic, 0.5 + 0.6 * is_dynamic)
        spread = side * sample_swing(
            0.2 + 0.4 * is_dynamic, 0.1 + 0.3 * is_dynamic, 0.15 + 0.5 * is_dynamic
        )
        elbow = shoulder + make_bone(0.16, lift, spread)
        flexion = abs(sample_swing(0.5, 0.6, 0.6))
        forearm = make_bone(1, lift + flexion, spread + sample_swing(0, 0.3, 0.3))
        stride = sample_swing(0.15, 0.15 + 0.5 * is_dynamic, 0.6 + 0.3 * is_dynamic)
        splay = side * sample_swing(
            0.05 + 0.2 * is_dynamic, 0.05 + 0.2 * is_dynamic, 0.06 + 0.4 * is_dynamic
        )
        knee = hip + make_bone(0.23, stride, splay)
        shin_angle = stride - abs(sample_swing(0.3, 0.4 * is_dynamic, 0.7))
        wrist, ankle = elbow + 0.14 * forearm, knee + make_bone(0.22, shin_angle, splay)
        parts += [
            (shoulder - 0.025 * outward - 0.015 * up, hip + 0.04 * up, 0.052, 0.05, TOP),
            (shoulder, elbow, 1.15 * arm, 0.9 * arm, sleeve),
            (elbow, wrist, 0.9 * arm, 0.6 * arm, cuff),
            (wrist, wrist + 0.055 * forearm, 0.015, 0.02, SKIN),
            (hip, knee, 1.2 * leg, 0.85 * leg, BOTTOM),
            (knee, ankle, 0.85 * leg, 0.55 * leg, shin),
            (ankle, ankle + make_bone(0.08, shin_angle + 1.2, splay), 0.027, 0.019, SHOES),
        ]
    bag = [chest + np.array([0, 0.03, -0.09]), wrist, hip + 0.08 * outward][rng.integers(3)]
    bag_radius = choose_value(0.35, sample_log_uniform(rng, 0.02, 0.08), 0.0)
    bag_end = bag + make_bone(1.5 * bag_radius + 0.01, sample_swing(0, 0.3, 0.3), tilt)
    parts.append((bag, bag_end, bag_radius, bag_radius, BAG))

    yaw = sample_swing(0, 2, 0.3 + 1.2 * is_dynamic * rng.random())
    roll = sample_swing(0, choose_value(0.4 * is_dynamic, 1.5, 0.05), 0.03 + 0.5 * is_dynamic)
    rotation = Rotation.from_euler("yz", np.stack([yaw, roll], 1)).as_matrix()
    ends = np.einsum("tij,petj->tpei", rotation, np.array([part[:2] for part in parts]))
    sway = [sample_swing(0, 0, 0.04), sample_swing(0, 0, 0.03 + 0.1 * is_dynamic)]
    ends[..., :2] += np.stack(sway, 1)[:, None, None]
    radii = np.array([part[2:4] for part in parts])
    return Figure(ends, radii, np.array([int(part[4]) for part in parts]), yaw)

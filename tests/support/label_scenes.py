"""Random predicted and ground-truth label images."""

import numpy as np


def generate_label_scene(seed, frames=8, size=(90, 140)):
    """Return (pred, truth): moving ellipses, with offsets, dropouts and id switches in `pred`."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(size)
    pred, truth = np.zeros((2, frames, *size), np.int64)
    centers = rng.uniform(0, 1, (3, 2)) * size
    for t in range(frames):
        centers += rng.normal(0, 3, centers.shape)
        for person, center in enumerate(centers, 1):
            pred_id = person + 3 * (rng.random() < 0.25)
            for labels, label, noise in ((truth, person, 0), (pred, pred_id * 51, 2.5)):
                cy, cx = center + rng.normal(0, noise, 2)
                if t == 0 or rng.random() < 0.8:
                    labels[t][((y - cy) / 22) ** 2 + ((x - cx) / 12) ** 2 < 1] = label
    truth[:, 40:44] = 255
    return pred, truth

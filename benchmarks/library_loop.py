"""The library-loop peer: stages 3 and 4 as per-crop calls to scikit-image and SciPy."""

import time

import numpy as np
from scipy.ndimage import distance_transform_edt
from skimage.color import rgb2gray
from skimage.registration import optical_flow_ilk
from skimage.segmentation import chan_vese
from skimage.util import img_as_float32
from torch import Tensor

ITERATION_COUNT = 5


def time_library_loop(crops: Tensor, masks: Tensor) -> float:
    """Return the seconds per crop for optical flow, a signed distance and a level set.

    Args:
        crops: (N, 3, 128, 96) with N > 2, uint8 or in [0, 1].
        masks: (N, 128, 96) bool.
    """
    gray = rgb2gray(img_as_float32(crops.cpu().numpy()), channel_axis=1)
    timestamps = []
    for previous, crop, mask in zip(gray, gray[1:], masks.cpu().numpy(), strict=False):
        optical_flow_ilk(crop, previous)
        phi = distance_transform_edt(mask) - distance_transform_edt(np.logical_not(mask))
        chan_vese(crop, init_level_set=phi, max_num_iter=ITERATION_COUNT, tol=0)
        timestamps.append(time.perf_counter())
    # The first crop is a warm-up, and is not timed.
    return (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1)

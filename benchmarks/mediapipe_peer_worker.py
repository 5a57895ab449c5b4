"""Read frames.npy and write result.npz. Runs in MediaPipe's environment, without hvx."""

import sys
import time

import numpy as np


def main(source: str, result: str) -> None:
    from mediapipe.python.solutions.pose import Pose

    frames = np.load(source)
    labels = np.zeros(frames.shape[:3], np.uint8)
    with Pose(enable_segmentation=True) as pose:
        # This call loads the models, and is not timed.
        pose.process(frames[0])
        start = time.perf_counter()
        for frame, label in zip(frames, labels, strict=True):
            if (mask := pose.process(frame).segmentation_mask) is not None:
                label[:] = mask > 0.5
        seconds = time.perf_counter() - start
    np.savez(result, labels=labels, seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Clips with exact alpha: an RGBA layer from `mattes/`, composited over a background video."""

from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hvx.video.loading import open_source

LAYER_SPLITS = {"long-hair": "tuning", "short-hair": "validation"}
FRAME_COUNT, WIDTH, HEIGHT = 16, 768, 512


@dataclass(frozen=True)
class Composite:
    """A static or moving layer, over a `background` path relative to the data root."""

    layer: str
    background: str
    is_moving: bool

    @property
    def name(self) -> str:
        motion = "moving" if self.is_moving else "still"
        return f"{self.layer}-{Path(self.background).stem}-{motion}"

    def render_layers(self, root: Path) -> NDArray[np.float32]:
        """Return (T, H, W, 4) premultiplied color and alpha, in [0, 1]."""
        layer = Image.open(root / "mattes" / f"{self.layer}.png").convert("RGBa")
        images = []
        for index in range(FRAME_COUNT):
            # Keep the layer's cropped bottom edge below the frame.
            left, top = (WIDTH - layer.width) / 2, HEIGHT - layer.height + 4.0
            if self.is_moving:
                left, top = left + 40 * np.sin(index / 6 - 1), top + 4 - 4 * np.cos(index / 4)
            shift = (1, 0, -left, 0, 1, -top)
            shifted = layer.transform(
                (WIDTH, HEIGHT), Image.Transform.AFFINE, shift, Image.Resampling.BILINEAR
            )
            images.append(np.asarray(shifted))
        return np.stack(images) / np.float32(255)

    def write_video(self, root: Path, path: Path) -> None:
        """Encode the composite as H.264 with 4:2:0 chroma, like a camera."""
        backgrounds = open_source(root / self.background).read(0, FRAME_COUNT)
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", 25, {"crf": "16"}, width=WIDTH, height=HEIGHT)
            for layer, frame in zip(self.render_layers(root), backgrounds, strict=True):
                image = Image.fromarray(frame.pixels.permute(1, 2, 0).numpy())
                background = np.asarray(ImageOps.fit(image, (WIDTH, HEIGHT)))
                mixed = 255 * layer[..., :3] + (1 - layer[..., 3:]) * background
                video_frame = av.VideoFrame.from_ndarray(
                    mixed.round().clip(0, 255).astype(np.uint8)
                )
                container.mux(stream.encode(video_frame))
            container.mux(stream.encode())


# Two static cameras and two panning cameras.
_BACKGROUNDS = ("videos/one-by-one.mp4", "frames/hall", "frames/blackswan", "frames/parkour")
COMPOSITES = [
    Composite(layer, background, is_moving)
    for layer in LAYER_SPLITS
    for background in _BACKGROUNDS
    for is_moving in (False, True)
]

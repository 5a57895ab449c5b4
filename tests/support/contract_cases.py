"""The arguments of each public op, for the contract tests in `test_contract.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from fixtures import make_noise

from hvx import ops

T, H, W = 3, 8, 10
FLOW_SIZE = (H // 2, W // 2)


@dataclass
class InputFactory:
    """Generates seeded arguments. With `fill`, masks are empty or full and images are constant."""

    batch: tuple[int, ...] = (2,)
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    fill: bool | None = None
    seed: int = 0

    def make_noise(self, *shape):
        self.seed += 1
        return make_noise(self.seed, *self.batch, *shape).to(self.device, self.dtype)

    def make_phi(self, *shape):
        phi = 1.5 * self.make_noise(*shape, H, W)
        return phi if self.fill is None else torch.full_like(phi, 20 if self.fill else -20)

    def make_masks(self, *shape):
        return self.make_phi(*shape) > 0

    def make_images(self, *shape):
        return (
            self.make_phi(*shape).sigmoid()
            if self.fill is None
            else self.make_masks(*shape).to(self.dtype)
        )

    def make_bins(self):
        return (self.make_images().float() * 7.9).long()

    def make_boxes(self):
        boxes = self.make_noise(4) / 2 + torch.tensor([1, 1, 9, 7]).to(self.device, self.dtype)
        # The box of an empty mask.
        return boxes * 0 if self.fill is False else boxes


@dataclass
class Case:
    """The arguments of one op.

    Attributes:
        tensors: the arguments that take leading dimensions.
        differentiable: the arguments in which the op is differentiable.
        options: the other arguments.
        shared: tensor arguments without batch dimensions.
        invalid: values that must be rejected, by argument; a callable transforms the valid value.
        returns: the result's dtype, if independent of the inputs'.
    """

    tensors: Callable[[InputFactory], dict]
    differentiable: tuple[str, ...] = ()
    options: dict = field(default_factory=dict)
    invalid: dict = field(default_factory=dict)
    shared: Callable[[InputFactory], dict] = lambda factory: {}
    returns: torch.dtype | None = None


def scale_to_255(images):
    return images * 255


def standardize_images(images):
    return (images - 0.45) / 0.22


def drop_last_column(tensor):
    return tensor[..., :-1]


def keep_first_channel(images):
    return images[..., :1, :, :]


def enlarge_batch(tensor):
    return torch.cat([tensor, tensor[:1]])


INVALID_IMAGES = [scale_to_255, standardize_images, keep_first_channel]
INVALID_ENERGIES = [ops.Energy(width=0), ops.Energy(temporal=-1), ops.Energy(band=1)]
INVALID_SHAPES = [drop_last_column, enlarge_batch]

CASES = {
    "backward_warp": Case(
        lambda inputs: {"images": inputs.make_phi(), "flow": inputs.make_noise(2, *FLOW_SIZE)},
        ("images", "flow"),
        invalid={"flow": [keep_first_channel, enlarge_batch]},
    ),
    "color_bins": Case(
        lambda inputs: {"images": inputs.make_images(3)},
        invalid={"images": INVALID_IMAGES, "levels": [0]},
        returns=torch.long,
    ),
    "color_log_ratio": Case(
        lambda inputs: {"models": inputs.make_images(2)[..., 0]},
        ("models",),
        invalid={"models": [drop_last_column], "spread": [0], "floor": [0]},
    ),
    "color_models": Case(
        lambda inputs: {"bins": inputs.make_bins(), "inside": inputs.make_images()},
        ("inside",),
        {"levels": 2},
        {
            "bins": [*INVALID_SHAPES, lambda bins: bins + 8, torch.Tensor.float],
            "inside": [scale_to_255],
        },
    ),
    "distance_to": Case(
        lambda inputs: {"masks": inputs.make_masks()},
        invalid={"masks": [torch.Tensor.float], "band": [0]},
        returns=torch.float32,
    ),
    "evolve": Case(
        lambda inputs: {
            "phi": inputs.make_phi(),
            "evidence": inputs.make_noise(H, W),
            "message": (inputs.make_phi(), inputs.make_images()),
        },
        ("phi", "evidence", "message"),
        {"iterations": 2},
        {"evidence": INVALID_SHAPES, "iterations": [-1], "energy": INVALID_ENERGIES},
    ),
    "forward_warp": Case(
        lambda inputs: {"images": inputs.make_phi(), "flow": inputs.make_noise(2, H, W)},
        ("images",),
        invalid={"flow": INVALID_SHAPES},
    ),
    "inward_direction": Case(
        lambda inputs: {"inside": inputs.make_images()},
        ("inside",),
        invalid={"inside": [scale_to_255], "radius": [0]},
    ),
    "log_likelihood": Case(
        lambda inputs: {"phi": inputs.make_phi(), "evidence": inputs.make_noise(H, W)},
        ("phi", "evidence"),
        invalid={"evidence": INVALID_SHAPES, "width": [0]},
    ),
    "log_prior": Case(
        lambda inputs: {
            "phi": inputs.make_phi(),
            "inward": inputs.make_noise(2, H, W),
            "magnitude": inputs.make_images(),
        },
        ("phi", "inward", "magnitude"),
        invalid={"inward": INVALID_SHAPES, "magnitude": [-1], "direction": [-1]},
    ),
    "look_up": Case(
        lambda inputs: {"table": inputs.make_noise(8), "bins": inputs.make_bins()},
        ("table",),
        invalid={"bins": [enlarge_batch, lambda bins: bins + 8, lambda bins: bins - 1]},
    ),
    "mask_boxes": Case(lambda inputs: {"masks": inputs.make_masks()}, returns=torch.float32),
    "matte": Case(
        lambda inputs: {"masks": inputs.make_masks(2), "frames": inputs.make_images(2, 3)},
        ("frames",),
        invalid={
            "masks": [torch.Tensor.long, lambda m: 255.0 * m],
            "frames": INVALID_IMAGES + INVALID_SHAPES,
        },
    ),
    "measure_motion": Case(
        lambda inputs: {"frames": inputs.make_images(T, 3)},
        ("frames",),
        invalid={"frames": INVALID_IMAGES, "shrink": [0], "iterations": [-1]},
    ),
    "optical_flow": Case(
        lambda inputs: {"first": inputs.make_images(3), "second": inputs.make_images(3)},
        ("first", "second"),
        invalid={
            "first": [scale_to_255],
            "second": [*INVALID_SHAPES, scale_to_255],
            "radius": [0],
            "damping": [0],
        },
    ),
    "probabilistic_template": Case(
        lambda inputs: {"masks": inputs.make_images(4), "distances": inputs.make_noise(4, 3)},
        ("masks", "distances", "kappa"),
        shared=lambda inputs: {"kappa": make_noise(0, 4).to(inputs.device, inputs.dtype)},
        invalid={"distances": INVALID_SHAPES, "kappa": [drop_last_column]},
    ),
    "propagate": Case(
        lambda inputs: {"phi": inputs.make_phi(1), "frames": inputs.make_images(T, 3)},
        ("phi",),
        {"keys": [1], "iterations": 1, "rigid": True},
        {
            "frames": INVALID_IMAGES + INVALID_SHAPES,
            "keys": [[T], [-1]],
            "iterations": [-1],
            "energy": INVALID_ENERGIES,
        },
    ),
    "redistance": Case(
        lambda inputs: {"field": inputs.make_phi()}, ("field",), {"band": 3}, {"band": [0]}
    ),
    "refine": Case(
        lambda inputs: {"phi": inputs.make_phi(T), "frames": inputs.make_images(T, 3)},
        ("phi", "frames"),
        {"iterations": 1},
        {
            "frames": INVALID_IMAGES + INVALID_SHAPES,
            "rounds": [-1],
            "iterations": [-1],
            "energy": INVALID_ENERGIES,
        },
    ),
    "register": Case(
        lambda inputs: {
            "image": inputs.make_images(),
            "flow": inputs.make_noise(2, H, W),
            "weight": inputs.make_images(),
        },
        ("image", "flow", "weight"),
        invalid={"flow": INVALID_SHAPES, "weight": INVALID_SHAPES},
    ),
    "registered_neighbours": Case(
        lambda inputs: {
            "phi": inputs.make_phi(T),
            "motion": ops.Motion(
                inputs.make_noise(T, *FLOW_SIZE).sigmoid(), inputs.make_noise(2 * T, 2, *FLOW_SIZE)
            ),
        },
        ("phi", "motion"),
        {"rigid": True},
        {"motion": [lambda motion: ops.Motion(motion.grey, motion.flow[:, 2:])]},
    ),
    "resample": Case(
        lambda inputs: {"images": inputs.make_phi(), "boxes": inputs.make_boxes()},
        ("images", "boxes"),
        {"size": (5, 12)},
        {"boxes": INVALID_SHAPES, "size": [(0, 4), (4,), 4]},
    ),
    "score_templates": Case(
        lambda inputs: {"templates": inputs.make_phi(4), "images": inputs.make_images(3)},
        options={"iterations": 1},
        invalid={
            "images": INVALID_IMAGES + INVALID_SHAPES,
            "iterations": [-1],
            "energy": INVALID_ENERGIES,
        },
    ),
    "signed_distance": Case(
        lambda inputs: {"masks": inputs.make_masks()},
        invalid={"masks": [torch.Tensor.float], "band": [0]},
        returns=torch.float32,
    ),
    "temporal_messages": Case(
        lambda inputs: {"others": inputs.make_phi(2), "precision": inputs.make_noise(2).abs()},
        ("others", "precision"),
        invalid={"precision": INVALID_SHAPES},
    ),
}

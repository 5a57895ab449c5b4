"""Learn κ for the built-in templates, or for a bank made from the user's masks."""

from collections.abc import Iterator
from pathlib import Path

import torch
from numpy.typing import NDArray
from torch import Tensor

from hvx.config import load_config
from hvx.errors import HvxError
from hvx.paper.bank import TEMPLATE_COUNT, create_templates, load_bank, save_bank
from hvx.templates.examples import Example, crop_example, generate_people, sample_people
from hvx.templates.fit import evaluate_kappa, fit_kappa
from hvx.video.loading import open_source
from hvx.video.mask_images import LabelDirectory

_MIN_MASKS = 8


def learn_templates(
    footage: Path | None, masks: Path | None, bank: Path, examples: int, seed: int
) -> None:
    """Print the config overrides for the learned κ, and its IoU on held-out examples."""
    generator = torch.Generator().manual_seed(seed)
    if examples < _MIN_MASKS:
        raise HvxError(f"examples={examples} is too few; use at least {_MIN_MASKS}")
    if footage and masks:
        if bank.exists():
            raise HvxError(f"{bank} exists; remove it, or set bank= to another path")
        templates, people = _build_bank(footage, masks, examples, generator)
        save_bank(templates, bank)
        print(f"templates.bank={bank}")
    elif footage or masks:
        raise HvxError("footage= and masks= must both be set; see --help")
    else:
        templates = load_bank(None)
        people = [crop_example(*pair, generator) for pair in generate_people(examples, generator)]

    iterations, test_count = load_config("paper").templates.iterations, len(people) // 4
    kappa = fit_kappa(templates, people[test_count:], iterations)
    print(f'"templates.kappa={kappa}"'.replace(" ", ""))
    learned = evaluate_kappa(templates, people[:test_count], iterations, kappa)
    equal = evaluate_kappa(templates, people[:test_count], iterations, [0.0] * 4)
    print(f"IoU on {test_count} held-out people: {learned:.3f}; with equal weights, {equal:.3f}")


def _build_bank(
    video: Path, directory: Path, examples: int, generator: torch.Generator
) -> tuple[Tensor, list[Example]]:
    frames = _read_labelled_frames(video, directory)
    people, masks = sample_people(frames, examples + TEMPLATE_COUNT, generator)
    if len(masks) < _MIN_MASKS:
        raise HvxError(f"{directory} has {len(masks)} masks; the minimum is {_MIN_MASKS}")
    # A mask that is a template cannot also be an example: it would match itself.
    count = min(TEMPLATE_COUNT, len(masks) // 2)
    return torch.stack([create_templates(mask) for mask in masks[:count]]), people[count:]


def _read_labelled_frames(video: Path, directory: Path) -> Iterator[tuple[Tensor, NDArray]]:
    """Yield each frame that has a label image, with void pixels set to background."""
    labels = LabelDirectory(directory)
    for frame, _, pixels in open_source(video).read():
        if frame in labels.files:
            if (ids := labels[frame]).shape != pixels.shape[1:]:
                size = f"{pixels.shape[2]}×{pixels.shape[1]}"
                raise HvxError(f"{labels.files[frame]} is not {size}, as its frame is; resize it")
            yield pixels, ids * (ids != labels.void_id)

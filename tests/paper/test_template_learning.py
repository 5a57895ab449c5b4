"""The template bank, and the command that learns κ."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit
from synthetic_scenes import create_trajectory, extract_scene, render_scene

from hvx.paper.bank import load_bank
from hvx.templates.__main__ import main
from hvx.templates.fit import fit_logistic_regression


def test_logistic_regression_recovers_known_weights():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20_000, 3))
    labels = rng.random(20_000) < expit(0.5 + features @ [-2, 1, 0])
    assert fit_logistic_regression(features, labels) == pytest.approx([0.5, -2, 1, 0], abs=0.08)


def test_body_model_generates_100_distinct_templates_that_fill_their_boxes():
    bank = load_bank(None) > 0.3
    assert len(bank.flatten(1).unique(dim=0)) == 100
    assert bank[:, :2].any((1, 2)).all() and bank[:, -2:].any((1, 2)).all()
    assert torch.equal(load_bank(None), load_bank(None))


def test_learned_kappa_penalizes_shape_distance_and_rewards_color_distance(capsys):
    main(["examples=24"])
    output = capsys.readouterr().out
    _, shape, color, _ = json.loads(re.search(r"\[.*\]", output)[0])
    learned, equal = map(float, re.findall(r"0\.\d+", output.splitlines()[-1]))
    assert shape < 0 < color
    assert learned > equal


def test_pipeline_uses_bank_built_from_user_masks(tmp_path, capsys):
    frames, truth = render_scene(10, create_trajectory(30, 3))
    for name, images in (("frames", frames.permute(0, 2, 3, 1)), ("masks", truth.byte())):
        (tmp_path / name).mkdir()
        for n, image in enumerate(images):
            Image.fromarray(image.numpy()).save(tmp_path / name / f"{n:05}.png")
    bank = tmp_path / "bank.safetensors"
    main([f"footage={tmp_path / 'frames'}", f"masks={tmp_path / 'masks'}", f"bank={bank}"])
    assert "templates.kappa=" in capsys.readouterr().out
    assert load_bank(str(bank)).min() > 0.7  # these people are rectangles
    labels = extract_scene(frames, "paper", **{"templates.bank": bank}).labels
    assert (labels == truth)[truth > 0].float().mean() > 0.95

    Image.new("L", (8, 8)).save(tmp_path / "masks/00003.png")
    with pytest.raises(SystemExit, match=r"00003\.png is not .*resize it"):
        main([f"footage={tmp_path / 'frames'}", f"masks={tmp_path / 'masks'}", f"bank={bank}2"])

"""Tuples, ranges, sets and NumPy values as keys of the Python API."""

from pathlib import Path

import numpy as np
import pytest
from fake_models import command_fixture, write_clip  # noqa: F401

import hvx


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"export": ("mot", "davis")}, {"export": ["mot", "davis"]}),
        ({"export": {"davis", "mot"}}, {"export": ["mot", "davis"]}),
        ({"export": np.array(["mot"])}, {"export": ["mot"]}),
        ({"export": ()}, {"export": []}),
        ({"people": range(1, 3)}, {"people": [1, 2]}),
        ({"people": frozenset([10, 9])}, {"people": [9, 10]}),
        ({"people": np.unique([2, 1])}, {"people": [1, 2]}),
        ({"people": (np.int32(1),)}, {"people": [1]}),
        ({"keyframes.size": (256, 192)}, {"keyframes.size": [256, 192]}),
        ({"keyframes": {"size": np.array([256, 192])}}, {"keyframes.size": [256, 192]}),
        ({"follow": {"region": (0, 0, np.float32(0.5), 1)}}, {"follow.region": [0, 0, 0.5, 1]}),
        ({"seed": np.int64(3), "int8": np.False_}, {"seed": 3, "int8": False}),
        ({"edges": np.float64(2), "device": np.str_("cpu")}, {"edges": 2.0, "device": "cpu"}),
    ],
)
def test_override_equals_its_builtin_form(keys, expected):
    expected_config = hvx.Extractor(overrides=expected).config
    assert hvx.Extractor(overrides=keys).config == hvx.Extractor(**keys).config == expected_config


@pytest.mark.parametrize(
    "keys",
    [
        {"keyframes.size": {384, 256}},
        {"keyframes.size": ((384, 256), (384, 256))},
        {"keyframes.size": (384,)},
        {"seed": (1, 2)},
        {"smooth": (1, 2)},
        {"export": (("mot",),)},
        {"people": np.array([1.5])},
        {"background": (0, 255, 0), "export": "composite"},
    ],
)
def test_value_of_wrong_shape_raises_one_line_with_its_key(keys):
    with pytest.raises(hvx.HvxError, match=rf"^{next(iter(keys))}[^\n]*$"):
        hvx.Extractor(overrides=keys)


def test_keys_of_one_call_are_converted(hvx_command):
    extractor = hvx.Extractor(export=("mot", "davis"), output="out")
    extractor(write_clip(Path("clip.mp4"), 4))
    assert Path("out/clip/davis").is_dir()
    assert extractor("out/clip", prompts=({"merge": (np.int64(1), 2)},)).ids == [1]
    extractor("out/clip", revision=np.int64(0), export={"mot"}, people=np.array([2]))
    assert {row.split(",")[1] for row in Path("out/clip/mot.txt").read_text().split()} == {"2"}
    with pytest.raises(hvx.HvxError, match=r"background=.* expected a string or a path"):
        extractor("out/clip", export="composite", background=(0, 255, 0))

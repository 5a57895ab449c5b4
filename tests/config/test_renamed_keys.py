"""Keys that were renamed after 0.2.0."""

from dataclasses import asdict

import pytest
from fake_models import command_fixture  # noqa: F401

from hvx.config import flatten_keys, load_config
from hvx.config.renamed_keys import RENAMED_KEYS
from hvx.errors import HvxError


def test_only_new_names_are_keys():
    keys = dict(flatten_keys(asdict(load_config()))).keys()
    assert keys >= set(RENAMED_KEYS.values())
    assert keys.isdisjoint(RENAMED_KEYS)


@pytest.mark.parametrize("overrides", [{"shots.sudden": 3}, {"shots": {"sudden": 3}}])
def test_python_override_error_names_new_key(overrides):
    with pytest.raises(HvxError, match=r"renamed; use shots\.min_cut_distance_ratio$"):
        load_config(overrides=overrides)


@pytest.mark.parametrize(
    "arguments",
    [
        ["shots.sudden=3"],
        ["+shots.sudden=3"],
        ["shots={sudden:3}"],
        ["-c", "job", "shots.sudden=3"],
    ],
)
def test_command_error_names_new_key(hvx_command, arguments):
    error = hvx_command("input=clip.mp4", *arguments)
    assert error == "error: shots.sudden was renamed; use shots.min_cut_distance_ratio"

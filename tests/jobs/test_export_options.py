"""An export's options are passed to its writer, and stored in its recipe."""

import json
from pathlib import Path

import pytest
from fake_models import command_fixture, write_clip  # noqa: F401

import hvx
from hvx.exports import EXPORTS, Export
from hvx.exports.annotations import mot

RESULT = Path("outputs/clip")


@pytest.fixture(autouse=True)
def probe_export(hvx_command, monkeypatch):
    """An export that uses two existing keys as its options, and writes its arguments."""

    def write_probe(volumes, directory, video, together=7, source=None):
        (directory / "probe.json").write_text(json.dumps([volumes.ids, together, source]))

    monkeypatch.setattr(mot, "write_probe", write_probe, raising=False)
    export = Export(
        "probe.json", "exports.annotations.mot:write_probe", options=("together", "source")
    )
    monkeypatch.setitem(EXPORTS, "probe", export)
    assert hvx_command(f"input={write_clip(Path('clip.mp4'))}", "export=probe") is None


def read_probe():
    return json.loads((RESULT / "probe.json").read_text())


def test_options_persist_through_correction_until_overridden(hvx_command):
    assert read_probe() == [[1, 2], 7, None]
    assert hvx_command(f"input={RESULT}", "export=probe", "together=2", "source=clip.mp4") is None
    hvx.extract(RESULT, prompts=[{"drop": 1}])
    assert read_probe() == [[2], 2, str(Path("clip.mp4").absolute())]
    hvx.extract(RESULT, export="probe", together=3)
    assert read_probe() == [[2], 3, None]


def test_option_without_matching_export_is_rejected(hvx_command):
    error = hvx_command(f"input={RESULT}", "export=mot", "together=2")
    assert error == "error: together= has no effect; add export=probe"

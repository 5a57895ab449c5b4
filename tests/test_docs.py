"""The API reference and the notebooks."""

import json
import re
import runpy
from pathlib import Path
from types import ModuleType

import pytest
import torch

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def test_api_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert page == generator["build_reference"](), "run python docs/make_api.py"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_has_no_outputs(path):
    assert not any(cell.get("outputs") for cell in json.loads(path.read_bytes())["cells"])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_imports_no_unpackaged_module(path):
    assert not re.search(r"(from|import) (benchmarks|tests)\b", path.read_text(encoding="utf-8"))


def test_training_notebook_uses_only_labelled_masks():
    notebook = ModuleType(__name__)
    for cell in json.loads((ROOT / "notebooks" / "3_training.ipynb").read_bytes())["cells"]:
        if "definitions" in cell["metadata"].get("tags", []):
            exec("".join(cell["source"]), vars(notebook))
    frames = torch.rand(20, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    masks = frames[:, 0] > 0.5
    clean, corrupted = (notebook.Shot(frames, labels, masks & False) for labels in (masks, ~masks))
    assert clean.labelled_indices == [10]
    corrupted.masks[10] = masks[10]
    first, second = (notebook.train_network([shot], seed=0, steps=6) for shot in (clean, corrupted))
    assert first(frames).equal(second(frames))
    assert not first(frames).equal(notebook.train_network([clean], 0, (0, 0, 0), steps=6)(frames))
    assert notebook.compute_mean_iou(lambda frames: frames[:, 0] - 0.5, [clean]) == 1
    assert notebook.compute_mean_iou(lambda frames: frames[:, 0] - 0.5, [corrupted]) == 0

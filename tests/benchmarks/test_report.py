"""The task table, and the generation of results.md."""

import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest

from benchmarks.__main__ import SECTION_TASKS, TASKS
from benchmarks.accuracy_report import load_records, publish_report
from benchmarks.options import Options
from benchmarks.report import write_sections

DOCS = Path(__file__).parents[2] / "docs"


def test_write_sections_replaces_matching_titles_and_appends_new_ones(tmp_path):
    page = tmp_path / "results.md"
    page.write_text("# Results\n\nAbout.\n\n## A\n\n1\n\nOld.\n\n## B\n\n2\n\nOld.\n")
    write_sections(tmp_path, ["## C", "4", "## A\n\n3"], "New.")
    assert page.read_text().split("\n\n") == [
        *("# Results", "About.", "## A", "3", "New."),
        *("## B", "2", "Old.", "## C", "4", "New.\n"),
    ]


def test_published_accuracy_section_matches_results_json(tmp_path):
    for name in ("results.md", "results.json"):
        shutil.copyfile(DOCS / name, tmp_path / name)
    record = load_records(DOCS)["balanced"]
    publish_report(record["sets"], "balanced", record["provenance"], tmp_path)
    assert (tmp_path / "results.md").read_text("utf-8") == (DOCS / "results.md").read_text("utf-8")


def test_published_command_includes_non_default_options_but_no_paths():
    options = Options(Path("data"), preset="fast", settings="a=1 b=2", validation=True)
    assert options.format_overrides() == ["preset=fast", "'settings=a=1 b=2'", "validation=true"]


@pytest.mark.parametrize("name", [*TASKS.values(), *SECTION_TASKS.values()])
def test_every_task_is_importable(name):
    pytest.importorskip("pymatting")
    assert callable(resolve_name(name))

"""What keeps an install working: bounded ranges, a lock within them, and no deprecated call."""

import ast
import sys
import tomllib
import warnings
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
RANGES = {own.name: own.specifier for own in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize("name", RANGES)
def test_range_ends_at_a_major_version(name):
    bounds = {bound.operator: bound.version for bound in RANGES[name]}
    # These have calendar versions, and so no major version.
    is_calendar_versioned = name in ("openvino", "pip", "tifffile")
    assert bounds.keys() == ({">="} if is_calendar_versioned else {">=", "<"})
    assert bounds.get("<", "0").isdigit()


def test_python_version_is_the_newest_supported_and_matches_the_dockerfile():
    version = (ROOT / ".python-version").read_text("utf-8").strip()
    supported = SpecifierSet(PROJECT["requires-python"])
    assert version in supported
    assert f"3.{int(version.split('.')[1]) + 1}" not in supported
    assert f"FROM python:{version}-" in (ROOT / "Dockerfile").read_text("utf-8")


def test_the_lock_file_holds_only_pins_and_fits_the_ranges():
    lines = (ROOT / "requirements.lock").read_text("utf-8").splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    stale = [name for name, own in RANGES.items() if name not in pins or pins[name] not in own]
    assert not stale, "run .ci/lock"


def test_every_library_that_hvx_imports_has_a_range():
    imported = set()
    for path in ROOT.glob("hvx/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"hvx"}
    owners = packages_distributions()
    assert not [
        name
        for name in libraries
        if not RANGES.keys() & set(map(canonicalize_name, owners.get(name, [name])))
    ]


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_a_deprecated_call_from_hvx_fails_a_test(category):
    with pytest.raises(category):
        warnings.warn_explicit("gone soon", category, "movie.py", 1, "hvx.video.video_file")

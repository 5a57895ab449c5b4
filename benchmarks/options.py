"""The options of `python -m benchmarks`. Its `--help` documents them."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING


@dataclass
class Options:
    data: Path = MISSING
    preset: str = "balanced"
    presets: str = "fast,balanced,best,paper"
    device: str = "auto"
    settings: str = ""
    clips: str | None = None
    validation: bool = False
    results: Path | None = None
    publish: str | None = None
    out: Path = Path("docs")
    cache: Path = Path("outputs/benchmark")

    @property
    def results_directory(self) -> Path:
        """Contains one result directory per clip."""
        return self.results or self.cache / "results" / self.preset

    def format_overrides(self) -> list[str]:
        """Return `key=value` for each non-default option that affects a measurement."""
        overrides = [
            shlex.quote(f"{key}={value}")
            for key in ("preset", "presets", "settings", "clips")
            if (value := getattr(self, key)) != getattr(Options, key)
        ]
        return [*overrides, "validation=true"] if self.validation else overrides

"""Score a result against ground-truth masks, and print the scores as JSON.

python -m hvx.eval pred=out/clip truth=masks/clip

pred     a result, a directory of label PNGs, or a directory with one of these per sequence
truth    a directory of label PNGs, or a directory with one per sequence
union    true merges all ids into one before scoring
partial  true scores only the labelled frames that the prediction covers
"""

import json
from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING

from hvx.config import read_options
from hvx.jobs.console import run_command


@dataclass
class Options:
    pred: Path = MISSING
    truth: Path = MISSING
    union: bool = False
    partial: bool = False


def main(arguments: list[str] | None = None) -> None:
    with run_command(__doc__, arguments) as arguments:
        options = read_options(Options, arguments)

        from hvx.metrics.directories import score_directories

        print(json.dumps(score_directories(**vars(options)), indent=2))


if __name__ == "__main__":
    main()

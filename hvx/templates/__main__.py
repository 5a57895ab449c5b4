"""Learn κ, and build a template bank from your own masks.

python -m hvx.templates [examples=400] [seed=1]
    Learn κ for the built-in templates, on generated scenes.
python -m hvx.templates footage=<video or frames> masks=<PNGs> [bank=bank.safetensors]
    Make a bank from your masks, which are numbered by frame, and learn κ for it.
"""

from dataclasses import dataclass
from pathlib import Path

from hvx.config import read_options
from hvx.jobs.console import run_command


@dataclass
class Options:
    footage: Path | None = None
    masks: Path | None = None
    bank: Path = Path("bank.safetensors")
    examples: int = 400
    seed: int = 1


def main(arguments: list[str] | None = None) -> None:
    with run_command(__doc__, arguments) as arguments:
        options = read_options(Options, arguments)

        from hvx.templates.learn import learn_templates

        learn_templates(**vars(options))


if __name__ == "__main__":
    main()

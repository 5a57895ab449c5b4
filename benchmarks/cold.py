"""Time the hvx command in a new process, including imports, model loading and the overlay."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import find_source, load_sequence
from benchmarks.options import Options
from benchmarks.report import format_table
from benchmarks.runs import get_warm_pipeline, run_pipeline
from hvx.errors import HvxError

# A direct child would inherit this process's peak RSS, so a small launcher starts the command.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def time_command(source: Path, *overrides: str) -> tuple[float, float]:
    """Return the wall-clock seconds and peak GiB of `python -m hvx.run`. Linux only."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, "-m", "hvx.run"]
        command += [f"input={source.absolute()}", *overrides]
        start = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True, cwd=directory)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise HvxError(
            f"hvx input={source} exited with {process.returncode}: {process.stderr[-300:]}"
        )
    return seconds, int(process.stdout) / 2**20


def measure_cold_start(options: Options) -> Iterator[str]:
    frames, rows = load_sequence(options.data, "parkour")[0], []
    source = find_source(options.data, "parkour")
    for preset in options.presets.split(","):
        run_pipeline(pipeline := get_warm_pipeline(preset, options.device), frames[:9])
        seconds, peak_gib = time_command(source, f"preset={preset}", f"device={options.device}")
        warm_seconds = run_pipeline(pipeline, frames).seconds
        rows.append((preset, f"{seconds:.1f}", f"{warm_seconds:.1f}", f"{peak_gib:.2f}"))
    yield "## Cold start\n\nThe `hvx` command on parkour's 100 frames, with the overlay."
    yield format_table(["preset", "total s", "warm pipeline s", "peak GiB"], rows)

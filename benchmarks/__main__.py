"""Benchmark hvx against its peers, and write the results to the docs.

python -m benchmarks <task> data=<directory> [key=value ...]

run         run a preset on the clips, and store the results in results=
score       score every <clip>/volumes.sqlite in results=
quick       run and score a five-minute subset, with cached network outputs
peers       score SAM 2.1 and MediaPipe on the action set, and publish; takes hours

These tasks rewrite their sections of <out>/results.md:
speed       time presets=, SAM 2.1 and MediaPipe on clips= (default: the action set)
race        time preset= and MediaPipe in alternating rounds
cold        time and peak memory of the hvx command in a new process
growth      time against resolution, person count and length
live        latency and accuracy of Extractor.live at 720p and 30 fps
stages      time the paper's stages 3 and 4 against scikit-image and SciPy
clicks      error reduction from three clicks; needs `run` for fast and balanced
hide        face leaks and coverage of export=hide beside deface, from results=
hide_speed  its speed beside deface
matte       alpha error and flicker, against pymatting
matte_speed time of the matte against pymatting, and of each export
gpu         accuracy, speed and memory on CUDA
all         run and score presets=, then every section except gpu

data=        contains frames/<clip>/ or videos/<clip>.mp4, and masks/<clip>/
preset=      balanced
presets=     fast,balanced,best,paper
settings=    overrides of the preset, as in "settings=keyframes.stride=8 edges=0"
clips=       comma-separated clip or set names; default: all
validation=  true adds the validation clips, which must not be used for tuning
results=     <cache>/results/<preset>
publish=     with score: the system name under which to publish the scores
device=auto  out=docs  cache=outputs/benchmark

docs/benchmark.md describes the clips and the metrics.
"""

from dataclasses import replace
from pkgutil import resolve_name

from benchmarks.options import Options
from benchmarks.report import describe_environment, write_sections
from hvx.config import read_options
from hvx.errors import HvxError
from hvx.jobs.console import run_command

# Tasks are imported lazily, so that `score` does not wait for torch.
TASKS = {
    "run": "benchmarks.extraction:extract_clips",
    "score": "benchmarks.scoring:score_results",
    "quick": "benchmarks.quick:score_subset",
    "peers": "benchmarks.peers:score_peers",
}
# Each of these yields the Markdown blocks of one or more sections.
SECTION_TASKS = {
    "speed": "benchmarks.speed:measure_speed",
    "race": "benchmarks.speed:compare_with_mediapipe",
    "cold": "benchmarks.cold:measure_cold_start",
    "growth": "benchmarks.scaling:measure_scaling",
    "live": "benchmarks.live:measure_live",
    "stages": "benchmarks.stages:measure_stages",
    "clicks": "benchmarks.clicks:measure_clicks",
    "hide": "benchmarks.hide:measure_coverage",
    "hide_speed": "benchmarks.hide:measure_speed",
    "matte": "benchmarks.matte:measure_accuracy",
    "matte_speed": "benchmarks.matte:measure_speed",
    "gpu": "benchmarks.gpu:measure_gpu",
}


def run_section_task(task: str, options: Options) -> None:
    command = " ".join(["python -m benchmarks", task, *options.format_overrides()])
    provenance = f"`{command}`: {describe_environment(options.device)}."
    options.cache.mkdir(parents=True, exist_ok=True)
    blocks = []
    try:
        for block in resolve_name(SECTION_TASKS[task])(options):
            print(block, end="\n\n", flush=True)
            blocks.append(block)
    finally:
        # A section takes minutes, so write those that finished before an exception.
        if blocks:
            write_sections(options.out, blocks, provenance)


def run_task(task: str, options: Options) -> None:
    if task in TASKS:
        resolve_name(TASKS[task])(options)
    elif task in SECTION_TASKS:
        run_section_task(task, options)
    else:
        for preset in options.presets.split(","):
            variant = replace(options, preset=preset, validation=True, publish=preset, results=None)
            run_task("run", variant)
            run_task("score", variant)
        for name in SECTION_TASKS:
            if name != "gpu":
                run_task(name, replace(options, preset="fast") if name == "race" else options)


def main(arguments: list[str] | None = None) -> None:
    with run_command(__doc__, arguments) as arguments:
        task, *overrides = arguments or [""]
        if task not in (names := [*TASKS, *SECTION_TASKS, "all"]):
            raise HvxError(f"unknown task {task!r}; valid tasks: {', '.join(names)}")
        run_task(task, read_options(Options, overrides))


if __name__ == "__main__":
    main()

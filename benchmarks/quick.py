"""Run and score a five-minute subset of the tuning clips, with cached network outputs."""

import time

from benchmarks.accuracy import ClipResult
from benchmarks.cache import InferenceCache
from benchmarks.data import load_sequence, read_frame_rate, select_clips
from benchmarks.options import Options
from benchmarks.runs import make_pipeline, run_pipeline
from benchmarks.scoring import build_report, format_report

FRAME_COUNTS = {"parkour": 49, "bmx-trees": 49, "schoolgirls": 49, "blackswan": 50, "mots-05": 70}
FRAME_COUNTS |= {f"close-{number}": 25 for number in range(1, 6)}


def score_subset(options: Options) -> None:
    cache = InferenceCache(options.cache)
    source = make_pipeline(options.preset, options.device, options.settings.split())
    pipeline = cache.wrap_pipeline(source)
    results, start = [], time.process_time()
    for clip in select_clips(options.clips, validation=False):
        if clip.name in FRAME_COUNTS:
            frames, _ = load_sequence(options.data, clip.name, FRAME_COUNTS[clip.name])
            run = run_pipeline(pipeline, frames, read_frame_rate(options.data, clip.name))
            print(f"{clip.name}: {run.keyframes} keyframes in {run.person_frames} person-frames")
            results.append(ClipResult(clip, run.volumes, options.data))
    calls = f"{cache.counts['computed']} calls computed and {cache.counts['reused']} reused"
    print(f"{time.process_time() - start:.0f} s of CPU, with {calls}\n")
    print(format_report(build_report(results)))

"""Score the peers on the action set. hvx changes do not affect them, and SAM 2.1 takes hours."""

from benchmarks.accuracy import ClipResult
from benchmarks.accuracy_report import publish_report
from benchmarks.data import load_sequence, select_clips
from benchmarks.mediapipe_peer import MediaPipePeer
from benchmarks.options import Options
from benchmarks.report import describe_environment
from benchmarks.sam2_peer import Sam2Peer
from benchmarks.scoring import build_report, format_report
from hvx.results.volumes import Volumes

SAM, MEDIAPIPE = "SAM 2.1", "MediaPipe"


def score_peers(options: Options) -> None:
    sam, mediapipe = Sam2Peer(options.device), MediaPipePeer(options.cache / "mediapipe")
    results: dict[str, list[ClipResult]] = {MEDIAPIPE: [], SAM: []}
    for clip in select_clips("action", options.validation):
        frames, truth = load_sequence(options.data, clip.name)
        labels = {
            MEDIAPIPE: mediapipe.segment_frames(frames)[0],
            SAM: sam.segment_frames(frames, truth),
        }
        for peer in results:
            results[peer].append(ClipResult(clip, Volumes.from_labels(labels[peer]), options.data))
    provenance = f"`python -m benchmarks peers`: {describe_environment(options.device)}"
    for peer in results:
        report = {"action": build_report(results[peer])["action"]}
        print(peer, format_report(report), sep="\n")
        publish_report(report, peer, provenance, options.out)

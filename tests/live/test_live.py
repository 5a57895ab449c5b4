"""`Extractor.live`, on staged videos. Real time is driven by events, never by the clock."""

import gc
import threading
from concurrent.futures import Future
from itertools import count, cycle
from types import SimpleNamespace

import pytest
import torch
from color_models import ColorDetector, create_color_pipeline
from synthetic_scenes import create_trajectory, render_scene

import hvx
from hvx.live import _Loop, budget, pace
from hvx.live.threads import Threads
from hvx.video.source import Frame

PATIENCE = 60


def extractor(preset="balanced", **overrides):
    made, pipeline = hvx.Extractor(preset), create_color_pipeline(preset, **overrides)
    made._worker.get_pipeline = lambda settings: pipeline
    return made, pipeline


def labels_of(results):
    return torch.cat([result.labels() for result in results])


def ious(labels, truth, id, person=None):
    found, true = labels == id, truth == (person or id)
    return (found & true).sum((1, 2)) / (found | true).sum((1, 2)).clamp(min=1)


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("hvx-")]


class Late:
    """In place of `Threads`: a key frame takes `keys` frames, and a look takes `looks`."""

    def __init__(self, pipeline, keys, looks):
        self.batcher, self.keys, self.looks = pipeline.batcher, keys, looks
        self.now, self.task, self.free, self.detecting = 0, None, 0, []

    def detect(self, requests):
        self.batcher.run_requests(requests)
        self.detecting.append((self.now + self.looks, Future()))
        return self.detecting[-1][1]

    def offer(self, task):
        self.now += 1
        while self.detecting and self.detecting[0][0] <= self.now:
            self.detecting.pop(0)[1].set_result(None)
        for own in (self.task, task):
            if own and self.free <= self.now and (requests := next(own, None)):
                self.batcher.run_requests(requests)
                self.task, self.free = own, self.now + self.keys


def late(frames, keys=2, looks=6, steps=(2,)):
    pipeline = create_color_pipeline()
    loop, threads = _Loop(pipeline, 25), Late(pipeline, keys, looks)
    plan = zip(count(), frames, cycle(steps))
    return labels_of(loop.step(Frame(n, n / 25, f), threads, own) for n, f, own in plan)


@pytest.mark.parametrize("realtime", [None, False, True])
def test_each_result_comes_before_the_next_frame_is_taken(realtime):
    frames, taken = render_scene(12, create_trajectory(30, 1))[0], []

    def camera():
        for frame in frames:
            taken.append(frame)
            yield frame.permute(1, 2, 0).numpy()

    for n, result in enumerate(extractor()[0].live(camera(), fps=50, realtime=realtime)):
        assert len(taken) == n + 1
        assert result.labels().shape == (1, 96, 192)
        assert (result.start, result.times(), result.shots) == (n, [n / 50], [] if n else [0])
    assert n == 11
    assert not own_threads()


@pytest.mark.parametrize("preset", ["balanced", "fast"])
def test_a_recording_is_followed_from_its_first_frame_and_repeatably(preset):
    frames, truth = render_scene(12, create_trajectory(10, 1), create_trajectory(160, -1, y=35))
    made = extractor(preset)[0]
    labels = labels_of(made.live(frames))
    assert min(ious(labels, truth, id).min() for id in (1, 2)) > 0.75
    assert labels_of(made.live(iter(list(frames)))).equal(labels)
    assert labels_of(made.live((f for f in frames), realtime=False)).equal(labels)
    assert labels_of(made.live(f for f in frames))[1:].equal(labels[1:])


def test_no_result_depends_on_a_later_frame():
    frames, made = render_scene(20, create_trajectory(10, 2))[0], extractor()[0]
    assert labels_of(made.live(frames[:14])).equal(labels_of(made.live(frames))[:14])


@pytest.mark.parametrize("run", [late, lambda frames: labels_of(extractor()[0].live(frames))])
def test_a_newcomer_is_found_within_a_second_and_ids_hold(run):
    def visitor(t):
        return (150, 30, 20, 50) if 30 <= t < 70 or t >= 110 else None

    frames, truth = render_scene(145, create_trajectory(10, 0.6), visitor)
    labels = run(frames)
    assert labels.unique().tolist() == [0, 1, 2]
    assert ious(labels, truth, 1)[15:].min() > 0.7
    assert ious(labels, truth, 2)[[*range(55, 70), *range(135, 145)]].min() > 0.7
    assert not (labels[80:110] == 2).any()


def test_a_better_prompt_replaces_a_mask_and_asks_for_no_earlier_frame(monkeypatch):
    for name in ("is_wanted", "improves"):
        monkeypatch.setattr(f"hvx.tracking.tracker.{name}", lambda *arguments: True)
    frames, truth = render_scene(36, create_trajectory(10, 2))
    assert ious(labels_of(extractor()[0].live(frames)), truth, 1).min() > 0.7
    assert ious(late(frames), truth, 1)[15:].min() > 0.6


@pytest.mark.parametrize("steps", [(2,), (1, 0)])
def test_late_answers_are_carried_to_where_the_person_is_now(steps):
    frames, truth = render_scene(60, create_trajectory(5, 2.5))
    # A key frame that is shown as it was made would be 10 to 20 pixels behind, of a width of 20.
    assert ious(late(frames, keys=4, steps=steps), truth, 1)[25:].min() > 0.6


@pytest.mark.parametrize("cut", [20, 23])
def test_no_mask_crosses_a_cut_even_if_its_answer_comes_after_it(cut):
    before, _ = render_scene(cut, create_trajectory(10, 1))
    after, truth = render_scene(30, create_trajectory(150), background_seed=1)
    frames = torch.cat([before, after])
    results = list(extractor()[0].live(frames))
    assert [shot for result in results for shot in result.shots] == [0, cut]
    for labels in (labels_of(results), late(frames, steps=(1, 0))):
        assert not labels[cut:, :, :140].any()
        assert ious(labels[cut:], truth, 1)[-5:].min() > 0.8


def test_in_real_time_no_frame_waits_for_a_network_and_closing_stops_the_threads(monkeypatch):
    frames, truth = render_scene(1, create_trajectory(30))
    (made, pipeline), gate, answered = extractor(), threading.Event(), []
    answer = pipeline.detector.__class__.__call__

    def gated(self, images):
        answered.append(gate.wait(PATIENCE))
        return answer(self, images)

    monkeypatch.setattr(ColorDetector, "__call__", gated)
    monkeypatch.setattr(Threads, "warm", lambda self: None)
    threads = torch.get_num_threads()
    results = made.live((frames[0] for _ in range(20_000)), realtime=True)
    assert not any(next(results).ids for _ in range(20))
    assert not answered
    gate.set()
    assert ious(next(r for r in results if r.ids).labels(), truth, 1) > 0.8
    assert len(own_threads()) == 3
    results.close()
    assert not own_threads()
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("realtime", [False, True])
@pytest.mark.parametrize("network", ["detector", "mask_model"])
def test_a_networks_error_reaches_the_caller(network, realtime, monkeypatch):
    def fail(*arguments):
        raise ZeroDivisionError

    (made, pipeline), frame = extractor(), render_scene(1, create_trajectory(30))[0][0]
    method = "__call__" if network == "detector" else "segment_from_memories"
    monkeypatch.setattr(type(getattr(pipeline, network)), method, fail)
    monkeypatch.setattr(Threads, "warm", lambda self: None)
    with pytest.raises(ZeroDivisionError):
        labels_of(made.live((frame for _ in range(20_000)), realtime=realtime))
    assert not own_threads()


def test_a_sources_error_comes_after_its_frames():
    frames, _ = render_scene(3, create_trajectory(30))
    results = extractor()[0].live((f for f in [*frames, frames[0, :, 1:]]), realtime=True)
    assert [next(results).start for _ in frames] == [0, 1, 2]
    with pytest.raises(hvx.HvxError, match="frame 3 is 192x95"):
        next(results)
    assert not own_threads()


def test_nothing_is_kept_of_old_frames():
    def held():
        gc.collect()
        storages = (t.untyped_storage() for t in gc.get_objects() if type(t) is torch.Tensor)
        return sum({one.data_ptr(): one.nbytes() for one in storages}.values())

    frames, _ = render_scene(
        50, create_trajectory(10, 2), lambda t: (150, 30, 20, 50) if t < 15 else None
    )
    results, sizes = extractor()[0].live((frames[n % 50] for n in count()), realtime=False), []
    for _ in range(3):
        assert sum(len(next(results).ids) for _ in range(50)) >= 50
        sizes.append(held())
    assert sizes[2] < sizes[0] + 2 * frames[0].numel()


@pytest.mark.parametrize(
    ("waits", "busy", "expected"),
    [
        ("....", False, "?---"),
        ("wwwww.w", False, "???++++"),
        ("wwwww", True, "?----"),
        ("ww.ww", False, "??---"),
        ("..wwwwwww.wwwwwwww.", False, "?----------------++"),
    ],
)
def test_a_source_is_real_time_if_it_keeps_its_reader_idle(waits, busy, expected, monkeypatch):
    clock = SimpleNamespace(wall=0, cpu=0)
    clock.perf_counter, clock.process_time = lambda: clock.wall, lambda: clock.cpu
    monkeypatch.setattr(pace, "time", clock)

    def source():
        for wait in waits:
            clock.wall += 0.03 * (wait == "w")
            clock.cpu += 0.03 * busy
            yield wait

    marks = ""
    for _, realtime in pace.paced(source(), 25):
        marks += {None: "?", False: "-", True: "+"}[realtime]
        clock.wall += 1  # the caller's own time is not the source's
    assert marks == expected


@pytest.mark.parametrize(("step", "worst"), [(0.01, 0.025), (0.035, 0.05), (0.09, 0.11)])
def test_slow_steps_are_left_out_so_that_no_lag_builds_up(step, worst, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    own, delays, taken = budget.Budget(30), [], []
    for due in (n / 30 for n in range(300)):
        clock.now = max(clock.now, due)
        with own.frame() as steps:
            clock.now += 0.004 + step * steps
        delays.append(clock.now - due)
        taken.append(steps)
    assert max(delays[30:]) < worst
    assert sum(map(bool, taken)) >= 0.5 * min(300, 10 / step)


@pytest.mark.parametrize(
    ("preset", "keys", "call", "message"),
    [
        ("paper", {}, {}, "use preset fast or balanced"),
        ("fast", {"export": "davis"}, {}, "export= needs the whole video"),
        ("fast", {"follow": {"top": 1}}, {}, "follow.top= needs the whole video"),
        ("fast", {}, {"fps": 0}, "fps=0"),
    ],
)
def test_what_cannot_be_live_is_refused_at_once(preset, keys, call, message):
    with pytest.raises(hvx.HvxError, match=message):
        hvx.Extractor(preset, **keys).live([], **call)

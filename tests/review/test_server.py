"""hvx.review without a browser: request validation, and the durability of accepted edits."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from threading import Event
from urllib.request import ProxyHandler, build_opener

import pytest
from block_scenes import ColorWorker, compute_frame_ious, create_catalog, write_result

import hvx
from hvx.jobs.result_directory import ResultConflictError, lock_directory
from hvx.review.app import create_app

CLICK = {"frame": 20, "id": 1, "points": [[40, 52]]}


class ReviewClient:
    def __init__(self, directory, worker=None):
        app, base_path = create_app(create_catalog(directory, worker))
        self.flask_client, self.base_path = app.test_client(), f"{base_path}0/"

    def send_get(self, path, **options):
        return self.flask_client.get(self.base_path + path, buffered=True, **options)

    def send_post(self, path, **body):
        body.setdefault("seen", self.send_get("state").json["revision"])
        return self.flask_client.post(self.base_path + path, json=body)

    def commit_edit(self, *entries):
        response = self.send_post("edit", entries=list(entries))
        assert response.status_code == 200, response.json

    def wait_until_idle(self):
        while (state := self.send_get("state").json)["busy"]:
            time.sleep(0.02)
        return state


@pytest.fixture
def directory(tmp_path, frames, truncated_labels):
    return write_result(tmp_path / "clip", frames, truncated_labels)


def block_propagation(worker):
    """Block the propagation at its first frame. Return the (is_blocked, may_resume) events."""
    mask_model, is_blocked, may_resume = worker.color_pipeline.mask_model, Event(), Event()
    segment = mask_model.segment_from_memories

    def wait_and_segment(*arguments):
        is_blocked.set()
        # Release the batcher's lock, as a real propagation does between frames.
        worker.color_pipeline.batcher._lock.release()
        may_resume.wait(60)
        worker.color_pipeline.batcher._lock.acquire()
        return segment(*arguments)

    mask_model.segment_from_memories = wait_and_segment
    return is_blocked, may_resume


def test_server_rejects_invalid_token_host_origin_and_path(directory):
    client = ReviewClient(directory)
    (directory / "notes.txt").write_text("private")
    assert client.send_get("state").status_code == 200
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.send_get("state", headers=tunnel_headers).status_code == 200
    for path in ("/", "/0/state", f"/{'x' * 32}/0/state", "/é"):
        assert client.flask_client.get(path).status_code == 403
    assert client.send_get("state", headers={"Host": "example.invalid"}).status_code == 400
    for origin in ("http://example.invalid", "http://localhost:1", "null"):
        assert client.send_get("state", headers={"Origin": origin}).status_code == 403
    for path in ("notes.txt", "review/..%2F__init__.py", "review/..", "../1/state", "masks/4"):
        assert client.send_get(path).status_code == 404
    response = client.flask_client.post(f"{client.base_path}edit", data='{"seen": 0}')
    assert response.status_code == 415


@pytest.mark.parametrize(
    "entries",
    [
        [],
        [3],
        {"drop": 1},
        [{"drop": 9}],
        [{"drop": 1}, {"drop": 2}],
        [{**CLICK, "frame": 40}],
        [{"frame": 20, "id": 1, "mask": "clip.png"}],
    ],
)
def test_invalid_edit_is_rejected_and_not_saved(directory, entries):
    response = ReviewClient(directory).send_post("edit", entries=entries)
    assert response.status_code == 400
    assert "clip.png" not in response.json["error"]
    assert hvx.load(directory).store.last_revision == 0


def test_preview_reuses_cached_clicks(directory, worker):
    client, mask_model = ReviewClient(directory, worker), worker.color_pipeline.mask_model
    assert client.send_post("preview", entries=[CLICK]).json["box"] == [30, 10, 20, 48]
    call_count = mask_model.call_count
    client.send_post(
        "preview", entries=[CLICK, {"frame": 20, "id": 1, "brush": [[5, 5]], "radius": 2}]
    )
    client.send_post("preview", entries=[CLICK])
    assert mask_model.call_count == call_count
    assert hvx.load(directory).revision == 0


def test_concurrent_tabs_and_command_lose_no_edit(directory, worker):
    first_tab, second_tab = ReviewClient(directory), ReviewClient(directory)
    first_tab.commit_edit({"drop": 2})
    assert second_tab.send_post("edit", entries=[{"drop": 3}], seen=0).status_code == 409
    with lock_directory(directory):
        assert "another run" in second_tab.send_post("edit", entries=[{"drop": 3}]).json["error"]
    second_tab.commit_edit({"drop": 3})
    assert worker.run_command(directory, "export=mot").ids == [1]
    first_tab.send_post("checkout", revision=1)
    assert json.loads((directory / "summary.json").read_text())["exports"]["mot"]["stale"]


def test_edits_are_accepted_during_propagation(directory, worker, true_labels, truncated_labels):
    client, (is_blocked, may_resume) = ReviewClient(directory, worker), block_propagation(worker)
    client.commit_edit(CLICK)
    assert is_blocked.wait(60)
    ious = compute_frame_ious(hvx.load(directory), true_labels, 1)
    assert (ious[19:22] > 0.9).tolist() == [False, True, False]
    with pytest.raises(ResultConflictError):
        worker.run_command(directory, "revision=0")
    client.commit_edit({"merge": [2, 1]})
    client.commit_edit({"split": 2, "frame": 22, "new_id": 7})
    client.send_post("checkout", revision=0)
    may_resume.set()
    client.wait_until_idle()

    assert hvx.load(directory).labels().equal(truncated_labels)
    expected = worker.run_command(directory, "revision=1").labels()
    assert compute_frame_ious(hvx.load(directory), true_labels, 1).min() > 0.9
    expected[expected == 1] = 2
    expected[22:][expected[22:] == 2] = 7
    assert worker.run_command(directory, "revision=3").labels().equal(expected)


def test_rapid_edits_are_all_propagated(directory):
    client, marked_frames = ReviewClient(directory), range(2, 40, 4)
    for frame in marked_frames:
        client.commit_edit({"frame": frame, "id": 2, "eraser": [[110, 32]], "radius": 6})
    state = client.wait_until_idle()
    assert (state["work"], state["people"][1]["marked"]) == ("", list(marked_frames))
    assert hvx.load(directory).store.metadata.pending_propagations == []


@pytest.mark.parametrize("seed", range(3))
def test_revision_equals_result_of_its_corrections_files(
    tmp_path, directory, frames, truncated_labels, seed
):
    client, rng, edits = ReviewClient(directory), random.Random(seed), {0: []}
    for _ in range(5):
        client.send_post("checkout", revision=(parent := rng.choice(list(edits)[-2:])))
        ids, frame = hvx.load(directory).ids, rng.randrange(12, 28)
        mark = {"frame": frame, "id": rng.choice(ids)}
        edit = rng.choice(
            [
                mark | {"points": [[20 + frame, 50]]},
                mark | {"eraser": [[110, 35], [110, 45]], "radius": 4},
                {"split": mark["id"], "frame": frame, "new_id": 10 + len(edits)},
            ]
        )
        if client.send_post("edit", entries=[edit]).status_code == 200:
            state = client.wait_until_idle()
            assert state["revisions"][-1] == {"parent": parent, "entries": [edit]}
            edits[state["revision"]] = [*edits[parent], edit]
    reference = write_result(tmp_path / "reference", frames, truncated_labels)
    for edit in edits[max(edits)]:
        (tmp_path / "fix.json").write_text(json.dumps([edit]))
        ColorWorker().run_command(reference, f"prompts={tmp_path / 'fix.json'}")
    assert len(edits) > 3
    actual = ColorWorker().run_command(directory, f"revision={max(edits)}").labels()
    assert actual.equal(hvx.load(reference).labels())


_SIGKILL_PROGRAM = """
import os, signal, sys, time
from pathlib import Path
from block_scenes import ColorWorker
from test_server import CLICK, ReviewClient

worker, calls = ColorWorker(), iter(range(3))
segment = worker.color_pipeline.mask_model.segment_from_memories
worker.color_pipeline.mask_model.segment_from_memories = lambda *args: (
    segment(*args) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
)
ReviewClient(Path(sys.argv[1]), worker).commit_edit(CLICK)
time.sleep(60)
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_edit_survives_sigkill_and_propagation_resumes(
    tmp_path, directory, frames, true_labels, truncated_labels, worker
):
    python_path = os.pathsep.join(sys.path)
    process = subprocess.run(
        [sys.executable, "-c", _SIGKILL_PROGRAM, directory],
        env=os.environ | {"PYTHONPATH": python_path},
    )
    assert process.returncode == -signal.SIGKILL
    ious = compute_frame_ious(hvx.load(directory), true_labels, 1)
    assert (ious[[16, 19, 20, 21]] > 0.9).tolist() == [0, 1, 1, 1]
    command_result = worker.run_command(shutil.copytree(directory, tmp_path / "copy"), "export=mot")
    ReviewClient(directory).wait_until_idle()
    assert hvx.load(directory).labels().equal(command_result.labels())

    reference = write_result(tmp_path / "reference", frames, truncated_labels)
    uninterrupted = ReviewClient(reference)
    uninterrupted.commit_edit(CLICK)
    uninterrupted.wait_until_idle()
    assert hvx.load(directory).labels().equal(hvx.load(reference).labels())


def test_result_of_0_1_0_accepts_clicks(tmp_path, worker):
    zipfile.ZipFile(Path(__file__).parents[1] / "results/released/0.1.0.zip").extractall(tmp_path)
    directory = tmp_path / "out/a"
    worker.run_command(directory, f"source={tmp_path / 'videos/a.mp4'}")
    client = ReviewClient(directory, worker)
    client.commit_edit({"frame": 4, "id": client.wait_until_idle()["freeId"], "points": [[78, 30]]})
    state = client.wait_until_idle()
    assert (state["revision"], state["leftOut"]) == (3, [])
    assert hvx.load(directory).masks(state["freeId"] - 1)[3:6, 16:48, 74:82].all()


def test_result_with_latin1_name_is_listed_and_opens(tmp_path, frames, truncated_labels):
    name = os.fsdecode(b"caf\xe9")
    directory = write_result(tmp_path / name / name, frames, truncated_labels)
    client = ReviewClient(directory.parent)
    listing = client.flask_client.get(client.base_path.removesuffix("0/"))
    assert listing.status_code == 200
    assert r'<a href="0/">caf\udce9</a>' in listing.text
    for path in ("", "review/result.js", "state", "packets/0", "masks/0", "appearance/1/0"):
        assert client.send_get(path).status_code == 200
    client.commit_edit({"drop": 2})
    assert hvx.load(directory).ids == [1, 3]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_server_responds_while_browser_command_is_running(
    tmp_path, frames, truncated_labels, monkeypatch
):
    directory = write_result(tmp_path / os.fsdecode(b"caf\xe9"), frames, truncated_labels)
    # The fake browser prints its URL, and exits when the stdin that it inherits is closed.
    (browser := tmp_path / "browser").write_text('#!/bin/sh\necho "opened $1"\nexec cat\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("DISPLAY", "")
    command = [sys.executable, "-m", "hvx.review", directory]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().strip()
            assert server.stdout.readline() == f"opened {url}\n"
            with build_opener(ProxyHandler({})).open(f"{url}0/state", timeout=30) as response:
                assert len(json.load(response)["people"]) == 3
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0


@pytest.mark.parametrize("revision", [-1, 1, 2**70])
def test_checkout_rejects_revision_out_of_range(directory, revision):
    response = ReviewClient(directory).send_post("checkout", revision=revision)
    assert response.status_code == 400
    assert f"no revision {revision}; choose from 0 to 0" in response.json["error"]


def test_command_serves_on_loopback_and_exits_on_sigint(directory):
    def start_server(*arguments):
        command = [sys.executable, "-m", "hvx.review", *map(str, arguments), "browser=false"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    with start_server(directory) as server:
        try:
            url = server.stdout.readline().strip()
            port = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/[\w-]{32}/", url)[1]
            with build_opener(ProxyHandler({})).open(f"{url}0/state") as response:
                assert len(json.load(response)["people"]) == 3
            stderr = start_server(directory, f"port={port}").communicate()[1]
            assert stderr.startswith(f"error: cannot use port={port}")
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    assert "contains no result" in start_server(directory / "nothing").communicate()[1]

"""The store and `Volumes`, against a pixel-by-pixel reference."""

import json
import multiprocessing
import pickle
import sqlite3
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch

from hvx.errors import HvxError
from hvx.results.records import ChunkResult, Patch
from hvx.results.store import IN_MEMORY_PATH, STORE_FILENAME, Header, Span, Store, reassign_spans
from hvx.results.volumes import Person, Volumes, create_chunk_volumes

HEADER = Header(width=23, height=17, fps=10, start=5, identity={"source": "a"})


def create_random_chunk(seed):
    """Return six overlapping tracklets with many ties. Two share an id; another is withdrawn."""
    rng = np.random.default_rng(seed)
    patches = []
    for frame in range(5, 9):
        for track in range(1, 7):
            height, width = rng.integers(1, 13, 2)
            scores = rng.integers(0, 4, (height, width), np.uint8)
            scores[0, 0] = scores[-1, -1] = 1
            left, top = rng.integers(24 - width), rng.integers(18 - height)
            patches.append(Patch(track, frame, left, top, scores, rng.integers(3) / 2, frame == 6))
    return ChunkResult(
        9, patches, {1: 1, 2: 300, 3: 300, 4: 0, 5: 7, 6: 2}, [7], {"a": 1}, b"state"
    )


def compute_expected_labels(chunk):
    labels, best = np.zeros((4, 17, 23), int), {}
    for patch in chunk.patches:
        for y, x in np.argwhere(patch.scores) if chunk.identities[patch.track] else []:
            pixel = patch.frame - 5, patch.top + y, patch.left + x
            priority = patch.scores[y, x], patch.confidence, -patch.track
            if priority > best.get(pixel, ()):
                best[pixel], labels[pixel] = priority, chunk.identities[patch.track]
    return labels


def create_store(path=IN_MEMORY_PATH, seed=0):
    store = Store.create(path, HEADER)
    store.append_chunk(create_random_chunk(seed), [0.5, 0.6, 0.75, 0.8])
    return store


@pytest.mark.parametrize("seed", range(20))
def test_overlaps_resolve_to_highest_score(seed):
    volumes, expected = (
        Volumes(create_store(seed=seed)),
        compute_expected_labels(create_random_chunk(seed)),
    )
    assert np.array_equal(volumes.labels(), expected)
    assert np.array_equal(volumes.masks(300, 6, 8), expected[1:3] == 300)
    assert np.array_equal(volumes.select([7]).labels(), expected * (expected == 7))
    for person in volumes.instances(6):
        rows, columns = np.nonzero(expected[1] == person.id)
        assert (
            person.slices == np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        )
        assert person.key


def test_store_round_trips_through_file(tmp_path):
    path = tmp_path / "a #1?%20é" / STORE_FILENAME
    path.parent.mkdir()
    create_store(path).close()
    store = Store(path)
    volumes = Volumes(store)
    assert volumes.people == [Person(person, 5, 8) for person in (1, 2, 7, 300)]
    assert (volumes.shots, volumes.times()) == ([5, 7], [0.5, 0.6, 0.75, 0.8])
    assert np.array_equal(
        store.get_patches(5, 0)[0].decode_scores(), create_random_chunk(0).patches[0].scores
    )
    assert store.get_checkpoint() == b"state"
    assert not volumes.complete
    store.mark_finished()
    assert Volumes(store).complete
    assert store.get_checkpoint() is None
    assert list(path.parent.iterdir()) == [path]


def test_revisions_can_be_undone_and_redone():
    store = create_store()
    before = Volumes(store)
    original = before.labels()
    track = store.get_next_track_id()
    spans = reassign_spans(reassign_spans(store.get_spans(), 7, 8, start=7), 1, 0, 6, 8)
    pixel_patch = Patch(track, 6, 0, 0, np.full((1, 1), 255, np.uint8), 1, True)
    assert store.add_revision([*spans, Span(track, 9)], [pixel_patch], [{"drop": 1}]) == 1
    after = Volumes(store)
    assert after.people[2:5] == [Person(7, 5, 6), Person(8, 7, 8), Person(9, 6, 6)]
    assert not after.masks(1, 6, 8).any()
    assert after.labels(6, 7)[0, 0, 0] == 9
    assert before.labels().equal(original)
    store.checkout_revision(0)
    assert Volumes(store).labels().equal(original)
    assert store.get_applied_entries() == []
    store.checkout_revision(1)
    assert store.get_applied_entries() == [{"drop": 1}]
    with pytest.raises(HvxError, match="no revision 2"):
        store.checkout_revision(2)


def test_metadata_attributes_map_to_stored_keys():
    store = create_store()
    metadata = store.metadata
    assert (metadata.finished, metadata.lost_frames, metadata.recording_gaps) == (False, None, [])
    metadata.pending_propagations.append({"frame": 1})
    assert metadata.pending_propagations == []
    metadata.pending_propagations, metadata.override_keys = [{"frame": 2}], ["seed"]
    metadata.sibling_source_name = "a.mp4"
    rows = {key: json.loads(value) for key, value in store._execute_query("SELECT * FROM meta")}
    assert (rows["carrying"], rows["chosen"], rows["beside"]) == ([{"frame": 2}], ["seed"], "a.mp4")
    with pytest.raises(AttributeError):
        metadata.unknown_key = 1
    copied = Store.create(IN_MEMORY_PATH, HEADER, metadata.export_provenance()).metadata
    assert (copied.override_keys, copied.pending_propagations) == (["seed"], [])


def test_failed_transaction_rolls_back():
    store = create_store()
    with pytest.raises(KeyError), store.open_transaction():
        store.add_revision([], entries=["drop everybody"])
        raise KeyError
    assert (store.revision, Volumes(store).ids) == (0, [1, 2, 7, 300])


def test_labels_round_trip():
    labels = np.random.default_rng(0).integers(0, 400, (3, 20, 30))
    volumes = Volumes.from_labels(labels, start=40)
    assert np.array_equal(volumes.labels(), labels)
    assert np.array_equal(volumes.labels(41, 99), labels[1:])
    with pytest.raises(HvxError, match="frames 40 to 42"):
        volumes.labels(0, 3)
    with pytest.raises(HvxError, match="person_id=400 does not exist"):
        volumes.masks(400)


def count_pixels(volumes, queue):
    queue.put(sum(int(person.mask.sum()) for person in volumes.instances(5)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("on_disk", [True, False])
def test_volumes_support_pickling_and_forking(tmp_path, on_disk):
    volumes = Volumes(create_store(tmp_path / STORE_FILENAME if on_disk else IN_MEMORY_PATH))
    assert pickle.loads(pickle.dumps(volumes)).labels().equal(volumes.labels())
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    context.Process(target=count_pixels, args=(volumes, queue)).start()
    assert queue.get(timeout=30) == np.count_nonzero(
        compute_expected_labels(create_random_chunk(0))[0]
    )


def test_replaced_or_invalid_store_is_rejected(tmp_path):
    path = tmp_path / STORE_FILENAME
    volumes = Volumes(create_store(path))
    volumes.close()
    Store.create(path, Header(23, 17, 10, 5, {"source": "b"})).close()
    with pytest.raises(HvxError, match="replaced"):
        volumes.labels()
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(HvxError, match="format 99"):
        Store(path)
    path.write_bytes(b"not a database" * 99)
    with pytest.raises(HvxError, match="damaged"):
        Store(path)


@pytest.mark.parametrize("integer_type", [int, np.int64, np.uint8, torch.tensor])
def test_frames_and_ids_accept_any_integer_type(integer_type):
    volumes = Volumes.from_labels(np.arange(1, 4).reshape(3, 1, 1))
    assert [person.id for person in volumes.instances(integer_type(1))] == [2]
    assert volumes.masks(integer_type(3), integer_type(1), integer_type(3)).flatten().tolist() == [
        False,
        True,
    ]


def summarize_volumes(volumes):
    """Return every public attribute except `store` and `shots`, and the result of every read."""
    names = "people width height fps start stop fingerprint revision source folder complete"
    instances = [astuple(item) for frame in range(5, 9) for item in volumes.instances(frame)]
    return (
        [getattr(volumes, name) for name in names.split()],
        [(*row[:3], row[3].tolist(), *row[4:]) for row in instances],
        [volumes.masks(person).tolist() for person in volumes.ids],
        (volumes.labels().tolist(), volumes.times(), list(volumes.tracks()), repr(volumes)),
    )


@pytest.mark.parametrize("seed", range(4))
def test_chunk_volumes_equal_stored_volumes_without_a_database(seed, monkeypatch):
    chunk, times = create_random_chunk(seed), [0.5, 0.6, 0.75, 0.8]
    # Backtracking appends patches out of order. Tracklet 6 starts on frame 6.
    patches = [patch for patch in chunk.patches[::-1] if (patch.track, patch.frame) != (6, 5)]
    chunk = replace(chunk, patches=patches, shots=[5, 7])
    stored = Volumes(create_chunk_volumes(HEADER, chunk, times).store)
    monkeypatch.delattr(sqlite3, "connect")
    volumes = create_chunk_volumes(HEADER, chunk, times)
    volumes.instances(5)[0].mask[:] = False
    volumes.close()
    for view in (volumes, pickle.loads(pickle.dumps(volumes)), volumes.select([7]).everyone()):
        assert summarize_volumes(view) == summarize_volumes(stored)
    assert summarize_volumes(volumes.select([300])) == summarize_volumes(stored.select([300]))
    assert (
        json.dumps([astuple(person) for person in volumes.people][:2]) == "[[1, 5, 8], [2, 6, 8]]"
    )
    assert create_chunk_volumes(HEADER, replace(chunk, shots=[]), times).shots == []

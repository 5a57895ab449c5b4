"""The source record of a store."""

import numpy as np

from hvx.results.recorded_source import save_source_record
from hvx.results.volumes import Volumes


def test_in_memory_store_has_no_sibling_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source := tmp_path / "clip.mp4").touch()
    store = Volumes.from_labels(np.zeros((1, 4, 4))).store
    save_source_record(store, {"source": str(source)})
    assert store.metadata.sibling_source_name is None
    assert Volumes(store).source == str(source)

"""Downloads of weights, from a local server that imitates the hub."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from hvx.config import list_presets, load_config
from hvx.errors import HvxError
from hvx.models import weights

MODEL = "facebook/detr-resnet-50"
COMMIT = weights.REVISIONS[MODEL]
FILES = ["config.json", "model.safetensors", "preprocessor_config.json"]


class HubHandler(BaseHTTPRequestHandler):
    """Serves `MODEL` at its pinned commit only. Each file contains `{}`."""

    def do_HEAD(self):
        if "/tree/" in self.path:
            entries = [{"type": "file", "path": name, "size": 2, "oid": "0" * 40} for name in FILES]
        elif self.path.startswith("/api/"):
            entries = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
        else:
            entries = {}
        body = json.dumps(entries).encode()
        self.send_response(200 if COMMIT in self.path else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        yield tmp_path / "hub"
        server.shutdown()


def test_pinned_revision_downloads_with_a_very_large_timeout(cache_directory, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setenv(name, "1500000000")
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", 1_500_000_000)
    directory = weights.locate_model(MODEL)
    assert directory.is_relative_to(cache_directory)
    assert sorted(path.name for path in directory.iterdir()) == FILES
    assert weights.get_revision(MODEL) == COMMIT


def test_unwritable_cache_is_reported_as_the_cause(cache_directory):
    cache_directory.write_text("a file")
    with pytest.raises(HvxError, match=r"^cannot download [^\n]*Not a directory[^\n]*$"):
        weights.locate_model(MODEL)


def test_unknown_model_is_reported_with_the_http_status(cache_directory):
    with pytest.raises(HvxError, match=r"^cannot download the weights no/such [^\n]*404[^\n]*$"):
        weights.locate_model("no/such")


@pytest.mark.parametrize("preset", list_presets())
def test_preset_models_have_pinned_revisions(preset):
    config = load_config(preset)
    assert {config.detector.model, config.keyframes.model} - {None} <= weights.REVISIONS.keys()

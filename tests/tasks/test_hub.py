"""Models by their name, from a server on this machine that answers as the Hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import transformers as hf

from tests.tasks import tiny
from tests.tasks.test_probe import declare_pooling
from torchdrop.errors import TorchdropError
from torchdrop.tasks.common import hub
from torchdrop.tasks.registry import load_corpus

NAME, COMMIT = "acme/tiny", "a" * 40
COPIES = ["onnx/model.onnx", "onnx/tokenizer.json", "tf_model.h5", "pytorch_model.bin", "own.py"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.split("?")[0]
        server.asked.append(path)
        if server.state == "hangs":
            server.released.wait()
            return
        files = {
            file.relative_to(server.folder).as_posix(): file.read_bytes()
            for file in server.folder.rglob("*.*")
        }
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if server.state == "down":
            status = 503
        elif NAME not in path:
            status, headers["X-Error-Code"] = 404, "RepoNotFound"
        elif "/tree/" in path:
            listed = [{"type": "file", "path": p, "size": 1, "oid": COMMIT} for p in files]
            body = json.dumps(listed if server.state == "up" else []).encode()
        elif "/resolve/" not in path:
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        elif body := files.get(path.split("/resolve/")[1].partition("/")[2], b""):
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.state, server.released = [], "up", threading.Event()
    server.folder = tiny.save_text_model(tmp_path / "served")
    declare_pooling(server.folder, {"pooling_mode_cls_token": True})
    (server.folder / "onnx").mkdir()
    for name in COPIES:
        (server.folder / name).write_text(name)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    # Otherwise huggingface_hub makes a request of its own once a day, which the tests would count.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    as_a_new_process(server)
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()
    as_a_new_process(server)


def as_a_new_process(server, state="up"):
    hub._complete_cache.cache_clear()
    server.asked, server.state = [], state


@pytest.fixture
def load(tmp_path):
    tiny.write_reviews(tmp_path / "reviews.csv", 6)
    corpus = load_corpus(tmp_path / "reviews.csv")
    return lambda head: tiny.build_task(NAME, corpus, None, head=head).model


@pytest.mark.parametrize("state", ["up", "lists no files"])
def test_only_needed_files_are_downloaded_and_then_nothing_is_asked(server, load, state):
    server.state = state
    assert not hub.is_downloaded(NAME)
    assert not server.asked
    folder = Path(hub.local_folder(NAME, False))
    assert not [name for name in COPIES if (folder / name).exists()]
    as_a_new_process(server, "down")
    assert hub.is_downloaded(NAME)
    assert load("probe").config.pooling == "cls"
    assert not server.asked


def test_code_and_pickles_are_downloaded_only_on_request(server):
    (server.folder / "model.safetensors").unlink()
    for trust in (False, True):
        folder = Path(hub.local_folder(NAME, trust))
        assert (folder / "own.py").exists() == (folder / "pytorch_model.bin").exists() == trust


@pytest.mark.parametrize("state", ["down", "hangs"])
def test_a_hub_that_does_not_answer_is_asked_once(server, monkeypatch, state):
    monkeypatch.setattr(hub, "_SECONDS_TO_ANSWER", 0.2)
    server.state = state
    for _ in range(2):
        with pytest.raises(TorchdropError, match=r"not in the cache.*Try again later"):
            hub.local_folder(NAME, False)
    assert len(server.asked) <= 1


def test_a_misspelt_name_is_not_called_an_outage(server):
    with pytest.raises(TorchdropError, match="no such folder, and no such public model"):
        hub.local_folder("acme/other", False)


def test_a_cache_that_transformers_filled_never_changes_the_pooling(server, load):
    hf.AutoModel.from_pretrained(NAME), hf.AutoTokenizer.from_pretrained(NAME)
    as_a_new_process(server, "down")
    assert isinstance(load("random"), hf.BertForSequenceClassification)
    with pytest.raises(TorchdropError, match=r"lacks modules\.json.*pools"):
        load("probe")
    assert len(server.asked) == 1
    as_a_new_process(server)
    assert load("probe").config.pooling == "cls"


def test_folders_and_built_in_models_need_no_download(tmp_path):
    assert hub.is_downloaded(str(tmp_path))
    assert hub.is_downloaded("scratch/vit")

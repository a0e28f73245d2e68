"""A stand-in for Hugging Face on loopback, for this process and those that it starts."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it redirects each file to its storage."""

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.set()
        if self.path.startswith("/api/models/user/repo"):
            siblings = [{"rfilename": file} for file in hub.files]
            self.answer(200, json.dumps({"id": "r", "sha": COMMIT, "siblings": siblings}).encode())
        elif self.path.startswith(f"/user/repo/resolve/{COMMIT}/"):
            self.answer(302, b"", Location=f"/storage/{name}")
        elif self.path.startswith("/storage/"):
            self.send_file(hub.files[name])
        else:
            self.answer(404, b"", **{"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        content = self.server.files[self.path.rpartition("/")[2]].read_bytes()
        facts = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT}
        self.answer(200, b"", **facts, **{"Content-Length": len(content)})

    def send_file(self, path):
        if self.server.mode == "no ranges" or "Range" not in self.headers:
            self.server.sent_bytes += path.stat().st_size
            return self.answer(200, path.read_bytes())
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(last + 1 - start)
        self.server.sent_bytes += len(body)
        start += self.server.mode == "wrong range"
        span = f"bytes {start}-{start + len(body) - 1}/{path.stat().st_size}"
        return self.answer(
            206, body[: 9 if self.server.mode == "cut" else None], **{"Content-Range": span}
        )

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(handler, tmp_path, monkeypatch):
    """A server that takes the hub's place, with an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("HF_ENDPOINT", address)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    disconnect(server)


def disconnect(server):
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(Hub, tmp_path, monkeypatch) as server:
        server.files, server.sent_bytes, server.mode = {}, 0, ""
        server.asked = threading.Event()
        server.handle_error = lambda *_: None
        yield server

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
XET_HASH = "2" * 64
XET_CHUNK_BYTES = 1 << 16


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it redirects each file to its storage."""

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.set()
        hub.tokens.add((self.path.split("/")[1], self.headers["Authorization"]))
        if self.path.startswith("/api/models/user/repo"):
            siblings = [{"rfilename": file} for file in hub.files]
            self.answer(
                200, json.dumps({"id": "r", "sha": hub.commit, "siblings": siblings}).encode()
            )
        elif self.path.startswith(f"/user/repo/resolve/{hub.commit}/"):
            self.answer(302, b"", Location=f"{hub.storage}/storage/{name}")
        elif self.path.startswith("/storage/"):
            self.send_file(hub.files[name])
        elif self.path.startswith("/xet/"):
            self.send_xet(self.path.split("/")[2:])
        else:
            self.answer(404, b"", **{"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        hub = self.server
        content = hub.files[self.path.rpartition("/")[2]].read_bytes()
        facts = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": hub.commit}
        if hub.mode in ("no size", "no length"):
            git_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            facts |= {"X-Linked-ETag": hub.etag or git_hash, "Location": "/elsewhere"}
            return self.answer(307, b"", **facts)
        if hub.mode == "xet":
            facts |= {"X-Xet-Hash": XET_HASH, "X-Xet-Refresh-Route": f"{address(hub)}/xet/token"}
        return self.answer(200, b"", **facts, **{"Content-Length": len(content)})

    def send_file(self, path):
        if self.server.mode == "no length":
            return self.answer(200, path.read_bytes(), **{"Content-Length": None})
        if self.server.mode == "no ranges" or "Range" not in self.headers:
            self.server.sent_bytes += path.stat().st_size
            return self.answer(200, path.read_bytes())
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(last + 1 - start)
        body = body[::-1] if self.server.mode == "damaged" else body
        self.server.sent_bytes += len(body[: self.server.breaks_after])
        start += self.server.mode == "wrong range"
        span = f"bytes {start}-{start + len(body) - 1}/{path.stat().st_size}"
        sent = body[: 9 if self.server.mode == "cut" else None]
        headers = {"Content-Range": span, "Content-Length": len(sent)}
        return self.answer(206, sent[: self.server.breaks_after], **headers)

    def send_xet(self, route):
        """The only file, as one block of uncompressed chunks that each have a header of 8 bytes."""
        hub, stride = self.server, XET_CHUNK_BYTES + 8
        if route == ["token"]:
            token = {"accessToken": "token", "exp": 1 << 40, "casUrl": f"{address(hub)}/xet"}
            return self.answer(200, json.dumps(token).encode())
        (content,) = (path.read_bytes() for path in hub.files.values())
        chunks = [content[at:][:XET_CHUNK_BYTES] for at in range(0, len(content), XET_CHUNK_BYTES)]
        block = b"".join((b"\0" + len(each).to_bytes(3, "little")) * 2 + each for each in chunks)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if route == ["block"]:
            hub.sent_bytes += len(block[start : last + 1])
            return self.answer(206, block[start : last + 1])
        if route[:2] != ["v1", "reconstructions"]:
            return self.answer(404, b"")
        first, end = start // XET_CHUNK_BYTES, min(last // XET_CHUNK_BYTES + 1, len(chunks))
        span, length = {"start": first, "end": end}, sum(map(len, chunks[first:end]))
        place = {"start": first * stride, "end": min(end * stride, len(block)) - 1}
        source = {"range": span, "url": f"{address(hub)}/xet/block", "url_range": place}
        recipe = {
            "offset_into_first_range": start % XET_CHUNK_BYTES,
            "terms": [{"hash": XET_HASH, "unpacked_length": length, "range": span}],
            "fetch_info": {XET_HASH: [source]},
        }
        return self.answer(200, json.dumps(recipe).encode())

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def address(server):
    return f"http://127.0.0.1:{server.server_port}"


@contextmanager
def serving(handler, tmp_path, monkeypatch):
    """A server that takes the hub's place, with an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    template = address(server) + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address(server))
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_ENDPOINT", address(server))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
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
        server.commit, server.breaks_after = COMMIT, None
        server.etag, server.storage, server.tokens = None, "", set()
        server.asked = threading.Event()
        server.handle_error = lambda *_: None
        yield server

"""A stand-in for the Hugging Face hub on 127.0.0.1, with one model and a second server as its CDN."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

MODEL = "tests/tiny"


class Request(NamedTuple):
    kind: str
    """`api`, `resolve` or `cdn`."""
    name: str
    sent: int
    has_token: bool


class Hub:
    def __init__(self):
        self.commits, self.requests, self.signature = {}, [], 0
        self.intercept = lambda kind, name: None
        """Called for each request. A status from it takes the place of the reply."""

    def commit(self, folder):
        """Makes the files in `folder` the head of the main branch."""
        self.head = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.commits[self.head] = {name: (data, hashlib.sha256(data).hexdigest()) for name, data in files.items()}

    def weight_bytes_sent(self):
        return sum(request.sent for request in self.requests if request.name.endswith(".safetensors"))

    def route(self, path):
        """The kind of request, its revision and the file's name."""
        match unquote(path).split("/")[1:]:
            case ["api", "models", owner, model, *rest] if f"{owner}/{model}" == MODEL:
                return "api", rest[1] if rest else "main", ""
            case [owner, model, "resolve", revision, *name] if f"{owner}/{model}" == MODEL:
                return "resolve", revision, "/".join(name)
            case ["cdn", signature, commit, name]:
                return "cdn", commit if signature == str(self.signature) else None, name
        return "unknown", None, ""

    def answer(self, kind, revision, name, wanted):
        commit = self.head if revision == "main" else revision
        if status := self.intercept(kind, name):
            return status, {}, b""
        if commit not in self.commits:
            code = "RepoNotFound" if kind == "unknown" else "RevisionNotFound"
            return (403, {}, b"") if kind == "cdn" else (404, {"X-Error-Code": code}, b"")
        files = self.commits[commit]
        if kind == "api":
            about = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(about).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        data, sha256 = files[name]
        if kind == "resolve" and name.endswith(".safetensors"):
            location = f"{self.cdn}/cdn/{self.signature}/{commit}/{name}"
            linked = {"X-Linked-Etag": f'"{sha256}"', "X-Linked-Size": len(data)}
            return 302, {"X-Repo-Commit": commit, "Location": location} | linked, b""
        if wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{sha256[:40]}"'}, data


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        hub = self.server.hub
        kind, revision, name = hub.route(urlsplit(self.path).path)
        status, headers, body = hub.answer(kind, revision, name, self.headers["Range"])
        sent = body if self.command == "GET" else b""
        hub.requests.append(Request(kind, name, len(sent), "Authorization" in self.headers))
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(sent)

    do_GET = do_HEAD = _serve

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving():
    hub = Hub()
    with _Server(("127.0.0.1", 0), _Handler) as front, _Server(("127.0.0.1", 0), _Handler) as cdn:
        # Under two names, since the library tells the hub from its CDN by the host.
        hub.endpoint, hub.cdn = f"http://127.0.0.1:{front.server_port}", f"http://localhost:{cdn.server_port}"
        for server in (front, cdn):
            server.hub = hub
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            front.shutdown()
            cdn.shutdown()

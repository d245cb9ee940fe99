"""A stand-in for the Hugging Face hub on 127.0.0.1 that takes uploads: accounts, repositories, Git LFS and commits."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.hub.client import TOKEN

USER, READ_ONLY_TOKEN = "me", "hf_reader"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def head(self):
        return hashlib.sha1(str(self.commits).encode()).hexdigest()


def _oid(name, data):
    if name.endswith(".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class WritableHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects, self.unknown_requests = {}, {}, []
        self.received = []
        """The SHA-256 of each large file that has arrived."""
        self.intercept = lambda method, path: None
        """Called for each request. A status from it takes the place of the reply."""

    def answer(self, method, path, token, body):
        if status := self.intercept(method, path):
            return status, {"error": "Not now."}, {}
        route = path.split("/")[1:]
        # As on the real hub, a large file goes to a signed address, with no token.
        if route[0] == "storage":
            assert hashlib.sha256(body).hexdigest() == route[1]
            self.objects[route[1]] = body
            self.received.append(route[1])
            return 200, {}, {}
        if token not in (TOKEN, READ_ONLY_TOKEN):
            return 401, {"error": "Invalid credentials in Authorization header"}, {}
        match route:
            case ["api", "whoami-v2"]:
                return 200, {"name": USER}, {}
            case ["api", "validate-yaml"]:
                return 200, {}, {}
            case ["api", "repos", "create"]:
                return self._create(json.loads(body), token)
            case ["api", "models", owner, model, *rest] | [owner, model, *rest]:
                name = f"{owner}/{model.removesuffix('.git')}"
                if name not in self.repos:
                    return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
                if (method == "POST" or rest[-1:] == ["write"]) and (token != TOKEN or owner != USER):
                    return 403, {"error": "You may not write here."}, {}
                if reply := self._in_repo(name, rest, body):
                    return reply
        self.unknown_requests.append(f"{method} {path}")
        return 400, {"error": "The stand-in does not know this request."}, {}

    def _create(self, wanted, token):
        name = f"{wanted['organization'] or USER}/{wanted['name']}"
        if token != TOKEN or not name.startswith(f"{USER}/"):
            return 403, {"error": "You don't have the rights to create a model under this namespace"}, {}
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(wanted.get("visibility") == "private" or bool(wanted.get("private"))))
        return status, {"url": f"{self.endpoint}/{name}"}, {}

    def _in_repo(self, name, route, body):
        repo = self.repos[name]
        match route:
            case [] | ["revision", _] | ["auth-check", "write"]:
                siblings = [{"rfilename": file} for file in repo.files]
                return 200, {"id": name, "sha": repo.head, "private": repo.private, "siblings": siblings}, {}
            case ["tree", _]:
                entries = [{"path": x, "size": len(data), "oid": _oid(x, data)} for x, data in repo.files.items()]
                return 200, [entry | {"type": "file"} for entry in entries], {}
            case ["resolve", _, *parts]:
                data = repo.files[file := "/".join(parts)]
                return 200, data, {"X-Repo-Commit": repo.head, "ETag": f'"{_oid(file, data)}"'}
            case ["preupload", "main"]:
                return 200, {"files": self._modes(repo, json.loads(body))}, {}
            case ["info", "lfs", "objects", "batch"]:
                return 200, {"objects": [self._action(each) for each in json.loads(body)["objects"]]}, {}
            case ["commit", "main"]:
                return self._commit(name, [json.loads(line) for line in body.splitlines()])
        return None

    def _modes(self, repo, request):
        ignored = request.get("gitIgnore", repo.files.get(".gitignore", b"").decode()).splitlines()
        return [
            {
                "path": name,
                "uploadMode": "lfs" if name.endswith(".safetensors") else "regular",
                "shouldIgnore": name in ignored,
                "oid": _oid(name, repo.files[name]) if name in repo.files else None,
            }
            for name in (file["path"] for file in request["files"])
        ]

    def _action(self, wanted):
        upload = {"upload": {"href": f"{self.endpoint}/storage/{wanted['oid']}"}}
        return wanted if wanted["oid"] in self.objects else wanted | {"actions": upload}

    def _commit(self, name, lines):
        repo = self.repos[name]
        for line in lines:
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != repo.head:
                    return 412, {"error": "A commit has happened since."}, {}
                case "file", value:
                    repo.files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    repo.files[value["path"]] = self.objects[value["oid"]]
                case "deletedFile", value:
                    del repo.files[value["path"]]
        repo.commits += 1
        return 200, {"commitUrl": f"{self.endpoint}/{name}/commit/{repo.head}", "commitOid": repo.head}, {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        status, reply, headers = self.server.answer(self.command, unquote(urlsplit(self.path).path), token, body)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(reply)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass


@contextmanager
def taking_uploads():
    with WritableHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
    assert hub.unknown_requests == []

"""A stand-in for Cloud Storage on 127.0.0.1: the part of the JSON API that gcsfs and TensorStore use.

It is written out because these tests need generation preconditions, moves and refusals, which the
gcp-storage-emulator package lacks. As in a real flat bucket, a folder is only a prefix of its objects' names.
"""

import base64
import itertools
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"


class Stored(NamedTuple):
    data: bytes
    generation: int
    metadata: dict


class Reply(NamedTuple):
    status: int
    body: bytes | dict = b""
    headers: dict | None = None


def failure(status, message):
    return Reply(status, {"error": {"code": status, "message": message}})


class CloudStorage(ThreadingHTTPServer):
    """One bucket. Tests reach into it directly, as another host would: behind the back of this process's clients."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.lock = threading.RLock()
        self._numbers = itertools.count(1)
        self.reset()

    def handle_error(self, request, client_address):
        """A client that is killed drops its connections, which is no error."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def reset(self):
        self._objects, self._uploads = {}, {}
        self.unknown_requests = []
        self.intercept = lambda action, name: None
        """Called before each `list`, `stat`, `read`, `write` and `delete`. A reply from it takes their place."""

    def put(self, name, data, metadata=None):
        with self.lock:
            self._objects[name] = Stored(data, next(self._numbers), metadata or {})

    def metadata(self, name):
        return self._objects[name].metadata

    def remove(self, name):
        with self.lock:
            del self._objects[name]

    def files(self, prefix=""):
        """The contents of the objects whose names start with `prefix`, by the rest of their names."""
        with self.lock:
            found = {name: stored for name, stored in self._objects.items() if name.startswith(prefix)}
        return {name.removeprefix(prefix): stored.data for name, stored in found.items()}

    def children(self, prefix):
        return sorted({name.split("/")[0] for name in self.files(prefix)})

    def download(self, prefix, folder):
        for name, data in self.files(prefix).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def deny_writes(self, pattern=""):
        denial = failure(403, "The caller does not have storage.objects.create access to the object.")
        self.intercept = lambda action, name: (
            denial if action in ("write", "delete") and re.search(pattern, name) else None
        )

    def answer(self, method, url, headers, body):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        route = [unquote(part) for part in re.sub("^(/upload|/download)?/storage/v1", "", path).split("/")[1:]]
        match method, route:
            case _, ["b", bucket, *_] if bucket != BUCKET:
                return failure(404, "The specified bucket does not exist.")
            case "GET", ["b", _]:
                # Most service accounts may use a bucket's objects, but not look at the bucket.
                return failure(403, "The caller does not have storage.buckets.get access to the bucket.")
            case "GET", ["b", _, "o"]:
                return self.intercept("list", query.get("prefix", "")) or self._list(query)
            case "GET", ["b", _, "o", name] if query.get("alt") == "media":
                return self._refusal("read", name, query) or self._read(name, headers["Range"])
            case "GET", ["b", _, "o", name]:
                return self._refusal("stat", name, query) or Reply(200, self._describe(name))
            case "DELETE", ["b", _, "o", name]:
                return self._refusal("delete", name, query) or self.remove(name) or Reply(204)
            case "POST", ["b", _, "o", name, "moveTo", "o", target]:
                return self._refusal("delete", name, query) or self._move(name, target)
            case "POST", ["b", _, "o", name, "rewriteTo", "b", _, "o", target]:
                return self._refusal("read", name, query) or self._copy(name, target)
            case "POST", ["b", _, "o"]:
                return self._start_upload(query, headers, body)
            case "POST", ["uploads", number]:
                return self._continue_upload(number, headers["Content-Range"], body)
            case "DELETE", ["uploads", number]:
                del self._uploads[number]
                return Reply(499)
        self.unknown_requests.append(f"{method} {url}")
        return failure(400, "The stand-in does not know this request.")

    def _refusal(self, action, name, query):
        if reply := self.intercept(action, name):
            return reply
        generation = str(self._objects[name].generation if name in self._objects else 0)
        if action != "write" and (generation == "0" or query.get("generation", generation) != generation):
            return failure(404, f"No such object: {BUCKET}/{name}")
        if query.get("ifGenerationMatch", generation) != generation:
            return failure(412, "At least one of the pre-conditions you specified did not hold.")
        return Reply(304) if query.get("ifGenerationNotMatch") == generation else None

    def _describe(self, name):
        data, generation, metadata = self._objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z")
        about = {"bucket": BUCKET, "name": name, "size": str(len(data)), "generation": str(generation)}
        about["crc32c"] = base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()
        return about | times | ({"metadata": metadata} if metadata else {})

    def _list(self, query):
        prefix, start, end = query.get("prefix", ""), query.get("startOffset", ""), query.get("endOffset", "\uffff")
        names = [name for name in sorted(self._objects) if name.startswith(prefix) and start <= name < end]
        nested = {name for name in names if query.get("delimiter") and "/" in name.removeprefix(prefix)}
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in nested})
        items = [self._describe(name) for name in names if name not in nested]
        return Reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})

    def _read(self, name, wanted):
        data, generation, _ = self._objects[name]
        headers = {"x-goog-generation": generation}
        if not wanted:
            return Reply(200, data, headers)
        first, last = wanted.removeprefix("bytes=").split("-")
        span = range(len(data))[
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        ]
        if not span:
            return failure(416, "The requested range is not satisfiable.")
        headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{len(data)}"
        return Reply(206, data[span.start : span.stop], headers)

    def _write(self, name, data, query):
        if reply := self._refusal("write", name, query):
            return reply
        self.put(name, data, query.get("metadata"))
        return Reply(200, self._describe(name))

    def _copy(self, name, target):
        data, _, metadata = self._objects[name]
        reply = self._write(target, data, {"metadata": metadata})
        return Reply(200, {"done": True, "resource": reply.body}) if reply.status == 200 else reply

    def _move(self, name, target):
        reply = self._copy(name, target)
        return (self.remove(name) or Reply(200, self._describe(target))) if reply.status == 200 else reply

    def _start_upload(self, query, headers, body):
        if query["uploadType"] == "media":
            return self._write(query["name"], body, query)
        if query["uploadType"] == "multipart":
            parts = (b"\n" + body).split(b"\n--" + headers.get_boundary().encode())[1:3]
            about, data = (part.split(b"\n\n", 1)[1] for part in parts)
            return self._write(json.loads(about)["name"], data, query | json.loads(about))
        if reply := self._refusal("write", query["name"], query):
            return reply
        self._uploads[number := str(next(self._numbers))] = query | json.loads(body or b"{}"), bytearray()
        return Reply(200, headers={"Location": f"http://{self.address}/uploads/{number}"})

    def _continue_upload(self, number, content_range, body):
        query, data = self._uploads[number]
        if reply := self.intercept("write", query["name"]):
            return reply
        data += body
        if content_range.endswith(f"/{len(data)}"):
            return self._write(query["name"], bytes(data), query)
        return Reply(308, headers={"Range": f"bytes=0-{len(data) - 1}"})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    # Otherwise each reply's body waits 40 ms for its headers to be acknowledged.
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        with self.server.lock:
            status, body, headers = self.server.answer(self.command, self.path, self.headers, body)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            self.send_response(status)
            for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            # gcsfs asks two questions at once, and hangs up on the slower.
            self.close_connection = True

    do_GET = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass

"""A stand-in for a W&B server, which has what the real client needs to start, log, upload and resume."""

import gzip
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY = {"id": "1", "name": "someone"}


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(lambda: {"history": {}, "summary": "{}", "files": {}, "config": "{}"})
        self.paths = set()

    def handle_error(self, request, client_address):
        """Killed clients drop their connections."""

    def answer(self, operation, variables):
        match operation:
            case "Viewer" | "GetViewer":
                return {"viewer": {"id": "1", "entity": "someone", "username": "someone", "teams": {"edges": []}}}
            case "RunResumeStatus":
                run = self.runs.get(variables["name"])
                bucket = run and self._resume_status(run)
                return {"model": {"id": "1", "name": variables["project"], "entity": ENTITY, "bucket": bucket}}
            case "UpsertBucket":
                run = self.runs[variables["name"] or variables["id"]]
                run |= {key: value for key, value in variables.items() if value}
                project = {"id": "1", "name": run["project"], "entity": ENTITY}
                bucket = {"id": run["name"], "name": run["name"], "displayName": run["displayName"], "project": project}
                return {"upsertBucket": {"bucket": bucket}}
            case "CreateRunFiles":
                folder = f"{self.url}/upload/{variables['run']}"
                files = [{"name": name, "uploadUrl": f"{folder}/{name}"} for name in variables["files"]]
                return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":
                # As for contents that the server already has. A table is uploaded as a file of the run too.
                artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
                return {"createArtifact": {"artifact": artifact}}
        return {}

    def take_stream(self, name, request):
        run, files = self.runs[name], request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run["history"] |= dict(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run["summary"] = summary["content"][-1]
        run["exitcode"] = request.get("exitcode", run.get("exitcode"))

    def _resume_status(self, run):
        return {
            **{"id": run["name"], "name": run["name"], "displayName": run["displayName"], "config": run["config"]},
            **{"summaryMetrics": run["summary"], "historyTail": json.dumps([*run["history"].values()][-1:])},
            **{"historyLineCount": len(run["history"]), "logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"},
            "wandbConfig": '{"t": {"1": [1]}}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request, answer = self._body(), {}
        if self.path == "/graphql":
            request = json.loads(request)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            answer = {"data": self.server.answer(operation, request.get("variables"))}
        elif self.path.endswith("/file_stream"):
            self.server.take_stream(self.path.split("/")[-2], json.loads(request))
        self._send(json.dumps(answer).encode())

    def do_PUT(self):
        _, _, run, name = self.path.split("/", 3)
        self.server.runs[run]["files"][name] = self._body()
        self._send(b"")

    def log_message(self, *_):
        pass

    def _body(self):
        self.server.paths.add(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _send(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

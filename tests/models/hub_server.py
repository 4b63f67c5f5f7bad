"""A local server with as much of the Hub's API as models need, for the real client to talk to."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee00" * 5
TOKEN = "hf_for_tests"


class Hub(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> name -> bytes
        self.private, self.gated = set(), set()
        self.lists = True
        self.statuses = {}  # file name -> the error status with which to answer
        self.downloads = []
        self.large_files = {}

    def add(self, repo, folder):
        self.repos[repo] = {file.name: file.read_bytes() for file in folder.iterdir()}
        return self.repos[repo]

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def serving(monkeypatch, cache):
    hub = Hub()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if path.startswith("/api/models/"):
            repo = path.removeprefix("/api/models/")
            if not hub.lists or repo not in hub.repos:
                return self._send(404, {})
            files = [{"rfilename": name} for name in hub.repos[repo]]
            info = {"id": repo, "sha": COMMIT, "siblings": files, "private": repo in hub.private}
            return self._send(200, info)
        repo, _, rest = path[1:].partition("/resolve/")
        name = rest.partition("/")[2]
        if repo not in hub.repos:
            return self._send(401, {}, {"X-Error-Code": "RepoNotFound"})
        if repo in hub.gated:
            return self._send(403, {}, {"X-Error-Code": "GatedRepo"})
        if name in hub.statuses:
            return self._send(hub.statuses[name], {})
        if name not in hub.repos[repo]:
            return self._send(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if self.command == "GET":
            hub.downloads.append(name)
        content = hub.repos[repo][name]
        etag = hashlib.sha256(content).hexdigest()
        return self._send(200, content, {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'})

    def do_HEAD(self):
        self.do_GET()

    def do_PUT(self):
        self.server.large_files[self.path.rpartition("/")[2]] = self._body()
        self._send(200, {})

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self._body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, {"error": "Invalid credentials"})
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo in hub.repos:
                return self._send(409, {"url": f"{hub.url}/{repo}", "error": "It exists"})
            hub.repos[repo] = {}
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private.add(repo)
            return self._send(200, {"url": f"{hub.url}/{repo}"})
        if "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {n: "lfs" if n.endswith(".safetensors") else "regular" for n in names}
            files = [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]
            return self._send(200, {"files": files})
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{hub.url}/lfs/{item['oid']}"}}
            return self._send(200, {"transfer": "basic", "objects": objects})
        if "/commit/" in path:
            repo = path.removeprefix("/api/models/").partition("/commit/")[0]
            for line in map(json.loads, body.splitlines()):
                file = line["value"]
                if line["key"] == "file":
                    hub.repos[repo][file["path"]] = base64.b64decode(file["content"])
                elif line["key"] == "lfsFile":
                    hub.repos[repo][file["path"]] = hub.large_files[file["oid"]]
            url = f"{hub.url}/{repo}/commit/{COMMIT}"
            return self._send(200, {"commitUrl": url, "commitOid": COMMIT})
        return self._send(200 if path == "/api/validate-yaml" else 404, {})

    def log_message(self, *_):
        pass

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _send(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

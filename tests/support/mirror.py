"""A mirror of the Hugging Face Hub on loopback. Like many real ones, it has no tree listing."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

MODEL = "some/model"


def point_client_at(port, cache, monkeypatch):
    """Gives the hub's client, in this process and its children, a local port and a cache of its own."""
    endpoint = f"http://127.0.0.1:{port}"
    settings = {"HF_HUB_CACHE": str(cache), "HF_HUB_ETAG_TIMEOUT": 1, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    for name, value in (settings | {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    return endpoint


class Mirror(ThreadingHTTPServer):
    """Serves `MODEL`. By default it serves only files, and answers all else with a plain 404."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.main = None
        # The commits of tags and of other branches, by name.
        self.tags = {}
        # Whether it names a model's files and explains a 404, as the hub itself does.
        self.has_api = False
        # Is given each file's name, and may return a status to answer with.
        self.on_request = lambda name: None
        self.asked = []
        self.sent = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder):
        files = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files
        return self.main

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, path = self.server, unquote(urlsplit(self.path).path)
        if path == f"/api/models/{MODEL}" and mirror.has_api:
            siblings = [{"rfilename": name} for name in mirror.commits[mirror.main]]
            self._answer(
                200, {}, json.dumps({"id": MODEL, "sha": mirror.main, "siblings": siblings}).encode()
            )
        elif path.startswith(f"/{MODEL}/resolve/"):
            self._serve_file(*path.removeprefix(f"/{MODEL}/resolve/").split("/", 1))
        else:
            self._answer(404, {"X-Error-Code": "RepoNotFound"} if mirror.has_api else {})

    def do_HEAD(self):
        self.do_GET()

    def _serve_file(self, revision, name):
        mirror = self.server
        mirror.asked.append(name)
        if status := mirror.on_request(name):
            self._answer(status, {})
            return
        commit = revision if revision in mirror.commits else mirror.tags.get(revision, mirror.main)
        if revision != "main" and revision not in mirror.tags and len(revision) != len(commit):
            self._answer(404, {"X-Error-Code": "RevisionNotFound"} if mirror.has_api else {})
            return
        content = mirror.commits[commit].get(name)
        if content is None:
            explained = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            self._answer(404, explained if mirror.has_api else {})
            return
        if self.command == "GET":
            mirror.sent.append(name)
        self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *message):
        pass

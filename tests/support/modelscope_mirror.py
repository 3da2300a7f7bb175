"""A mirror of ModelScope on loopback, with the two routes that a download needs."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class ModelScopeMirror(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        # The files of each model and revision.
        self.repositories = {}
        # Is given each file's name, or None for a listing, and may return a status to answer with.
        self.on_request = lambda name: None
        self.requests = 0
        self.sent = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self, home):
        """Points the client here. It then asks no other host, not even for the region of its cloud."""
        return {
            "VLLM_USE_MODELSCOPE": "True",
            "MODELSCOPE_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "MODELSCOPE_DOWNLOAD_INTER_CLOUD_REGIONS": "",
            "MODELSCOPE_CACHE": str(home / "cache"),
            "MODELSCOPE_HOME": str(home / "settings"),
            "MODELSCOPE_API_TOKEN": "",
            "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": "1",
            "MODELSCOPE_DOWNLOAD_MAX_RETRIES": "0",
            "no_proxy": "127.0.0.1",
        }

    def publish(self, model, folder, revision="master"):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.repositories[model, revision] = {
            str(path.relative_to(folder)): path.read_bytes() for path in paths
        }

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        mirror.requests += 1
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        model, _, route = url.path.removeprefix("/api/v1/models/").partition("/repo")
        files = mirror.repositories.get((model, query.get("Revision")))
        name = query.get("FilePath")
        if status := mirror.on_request(name):
            self._answer(status, b"{}")
        elif files is not None and route == "/files":
            listing = [
                {"Path": path, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
                for path, data in files.items()
            ]
            self._answer(200, json.dumps({"Code": 200, "Success": True, "Data": {"Files": listing}}).encode())
        elif files is not None and name in files:
            mirror.sent.append(name)
            self._answer(200, files[name])
        else:
            self._answer(404, b'{"Success": false, "Message": "record not found"}')

    def _answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *message):
        pass

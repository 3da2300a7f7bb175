"""A web server on loopback that has one image, and several ways of failing."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, rest = self.path[1:].partition("/")
        with suppress(ConnectionError):
            if route in ("to", "loop"):
                self._begin(302, Location=unquote(rest) or self.path)
            elif route == "large":
                self._begin(200, **{"Content-Length": 1 << 30})
            elif route == "endless":
                self._begin(200)
                for _ in range(100):
                    self.wfile.write(bytes(1 << 16))
            elif route == "slow":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nSlow: ")
                for _ in range(200):
                    self.wfile.write(b"a")
                    time.sleep(0.05)
            elif route.startswith("image"):
                self._begin(200, **{"Content-Length": len(self.server.file)})
                self.wfile.write(self.server.file)
            else:
                self._begin(404)

    def _begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def image_host(file):
    """The server has `address`, `url`, and the `paths` that it was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.file = file
        server.paths = []
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.address}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()

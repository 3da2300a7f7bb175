"""Clients that write HTTP/1.1 and HTTP/2 by hand, for requests that a library would not send."""

import http.client
import json
import socket
import struct
from contextlib import closing

import hpack

from tests.server.harness import PATIENCE

JSON = {"Content-Type": "application/json"}


def connect(server, service="http"):
    return socket.create_connection(("127.0.0.1", server.ports[service]), PATIENCE)


def call(server, path, body=None, headers=JSON, service="http"):
    """Returns the status and the body. A body that is an iterator is sent in chunks."""
    with closing(http.client.HTTPConnection(server.address(service), timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def head_of(path, *headers, method="POST"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: test", *headers, "", ""]).encode()


def post_of(path, body):
    content = json.dumps(body).encode()
    return head_of(path, f"Content-Length: {len(content)}") + content


def read_response(received):
    """Reads one response from `connection.makefile("rb")`, and leaves the next ones there."""
    status = int(received.readline().split()[1])
    headers = http.client.parse_headers(received)
    if headers["Transfer-Encoding"] != "chunked":
        return status, received.read(int(headers.get("Content-Length", 0)))
    body = b""
    while size := int(received.readline(), 16):
        body += received.read(size + 2)[:-2]
    received.readline()
    return status, body


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def grpc_message(request):
    content = request.SerializeToString()
    return struct.pack(">BI", 0, len(content)) + content


class Http2:
    def __init__(self, connection):
        self.connection = connection
        self._received = connection.makefile("rb")
        self._encoder = hpack.Encoder()
        self._decoder = hpack.Decoder()
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0))

    def header_block(self, method, *extra):
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": f"/inference.GRPCInferenceService/{method}",
            ":authority": "test",
            "content-type": "application/grpc",
            "te": "trailers",
        }
        return self._encoder.encode([*headers.items(), *extra])

    def result(self, stream):
        """Returns the data and the trailers of a call."""
        data = b""
        while True:
            length = int.from_bytes(self._received.read(3), "big")
            kind, flags, of_stream = struct.unpack(">BBI", self._received.read(6))
            payload = self._received.read(length)
            if kind == 0 and of_stream == stream:
                data += payload
            if kind == 1:
                headers = dict(self._decoder.decode(payload))
                if flags & 1 and of_stream == stream:
                    return data, headers

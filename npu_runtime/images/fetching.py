"""Fetches images from the hosts that the operator has listed, and from no others."""

import socket
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import NamedTuple
from urllib.parse import quote as percent_encode
from urllib.parse import urljoin, urlsplit

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.images.sources import check_bytes
from npu_runtime.request_limits import RequestLimits
from npu_runtime.validation import quote
from npu_runtime.version import VERSION

_MOST_REDIRECTS = 5
_LONGEST_URL = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_USUAL_PORTS = {"http": 80, "https": 443}
_HEADERS = {"Accept": "image/*", "User-Agent": f"triton-npu/{VERSION}"}


class _Target(NamedTuple):
    is_secure: bool
    host: str
    port: int
    path: str


def check_urls(urls: Sequence[str], hosts: Collection[str]) -> None:
    for url in urls:
        _target_of(url, hosts)


def fetch_images(urls: Sequence[str], hosts: Collection[str], limits: RequestLimits) -> dict[str, bytes]:
    """The limits on bytes and on time count for all of them together."""
    check_urls(urls, hosts)
    deadline = time.monotonic() + limits.max_fetch_seconds
    files: dict[str, bytes] = {}
    for url in urls:
        download = _Download(limits, deadline, sum(map(len, files.values())))
        files[url] = download.follow(url, hosts)
    return files


def _target_of(url: str, hosts: Collection[str]) -> _Target:
    """The connection is made from these very parts, so no second parser can read another host."""
    if not hosts:
        raise UnsupportedRequestError(
            "the server fetches no URL, since 'allowed_media_domains' lists no host; send the image's data"
        )
    try:
        parts = urlsplit(url.strip())
        usual_port = _USUAL_PORTS[parts.scheme]
        port = parts.port or usual_port
        path = percent_encode(parts.path + (f"?{parts.query}" if parts.query else ""), "%/?:@!$&'()*+,;=[]")
    except (ValueError, KeyError):
        raise InvalidRequestError(f"{quote(url)} is no valid http or https URL") from None
    if len(url) > _LONGEST_URL or parts.username is not None:
        raise InvalidRequestError(f"an image's URL may have {_LONGEST_URL} characters, and no user's name")
    host = parts.hostname or ""
    spelt = f"[{host}]" if ":" in host else host
    if not host or {spelt, f"{spelt}:{port}"}.isdisjoint(hosts):
        raise InvalidRequestError(
            f"an image's URL leads to {quote(parts.netloc)}, which is not in 'allowed_media_domains'"
        )
    return _Target(parts.scheme == "https", host, port, path or "/")


class _Download:
    def __init__(self, limits: RequestLimits, deadline: float, bytes_before: int) -> None:
        self._limits = limits
        self._deadline = deadline
        self._bytes_before = bytes_before

    def follow(self, url: str, hosts: Collection[str]) -> bytes:
        failure = f"the image at {quote(url)} could not be fetched"
        for _ in range(1 + _MOST_REDIRECTS):
            try:
                answer = self._get(_target_of(url, hosts))
                self._seconds_left()
                if isinstance(answer, bytes):
                    return answer
                url = urljoin(url, answer)
            except (OSError, HTTPException, ValueError) as cause:
                if time.monotonic() >= self._deadline:
                    limit = self._limits.describe("max_fetch_seconds")
                    raise InvalidRequestError(f"{failure} in time; {limit}") from None
                raise InvalidRequestError(f"{failure}, since {_explain(cause)}") from None
        raise InvalidRequestError(f"{failure}, since it has over {_MOST_REDIRECTS} redirects")

    def _get(self, target: _Target) -> bytes | str:
        """Returns the file, or the place that a redirect names."""
        kind = HTTPSConnection if target.is_secure else HTTPConnection
        with closing(kind(target.host, target.port, timeout=self._seconds_left())) as connection:
            connection.connect()
            # The socket's own timeout starts anew with every byte.
            timer = threading.Timer(self._seconds_left(), _cut, [connection.sock])
            timer.daemon = True
            timer.start()
            try:
                connection.request("GET", target.path, headers=_HEADERS)
                with connection.getresponse() as response:
                    return self._read(response)
            finally:
                timer.cancel()

    def _read(self, response: HTTPResponse) -> bytes | str:
        if response.status in _REDIRECTS and (location := response.getheader("Location")):
            return location
        if response.status != HTTPStatus.OK:
            raise _StatusError(response.status)
        check_bytes(self._bytes_before + (response.length or 0), self._limits)
        file = response.read(self._limits.max_image_bytes - self._bytes_before + 1)
        check_bytes(self._bytes_before + len(file), self._limits)
        return file

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError
        return seconds


class _StatusError(HTTPException):
    pass


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _explain(cause: Exception) -> str:
    """Repeats nothing that the host has sent, since a client may have no right to read that."""
    if isinstance(cause, _StatusError):
        return f"its host answered with the status {cause}"
    if isinstance(cause, OSError):
        return f"the connection failed ({cause.strerror or type(cause).__name__})"
    return "its host's answer is not valid HTTP"

"""What `serve` tells the gateway's process."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Tls(NamedTuple):
    certificate: Path
    # None if the certificate's file holds the key too.
    key: Path | None
    # The authorities whose clients are let in. None lets every client in.
    authorities: Path | None


class Cors(NamedTuple):
    origins: list[str]
    methods: list[str]
    headers: list[str]
    allows_credentials: bool


@dataclass(frozen=True)
class GatewayOptions:
    grpc_address: str
    # None if Triton's metrics are turned off.
    metrics_socket: Path | None
    # The folder of the engines' records.
    engines: Path
    api_keys: list[str]
    tls: Tls | None
    cors: Cors | None

"""The addresses that the server listens on."""

import os
import socket
from dataclasses import dataclass
from itertools import pairwise

from npu_runtime.errors import ConfigError


@dataclass(frozen=True)
class Endpoints:
    host: str
    # By Triton's name for the service: http, grpc, metrics. A service that is turned off is absent.
    ports: dict[str, int]

    @classmethod
    def resolve(cls, host: str, ports: dict[str, int], triton_arguments: list[str]) -> "Endpoints":
        """Takes account of the arguments that go straight to tritonserver."""
        words = [word.lower() for argument in triton_arguments for word in argument.split("=", 1)]
        enabled = {}
        for service, port in ports.items():
            if f"--{service}-port" in words or f"--{service}-address" in words:
                raise ConfigError(
                    f"set the {service} address with --host and --{service}-port, before the --"
                )
            switches = [value for flag, value in pairwise(words) if flag == f"--allow-{service}"]
            if not switches or switches[-1] not in ("false", "off", "0"):
                enabled[service] = port
        if len(set(enabled.values())) < len(enabled):
            raise ConfigError("--http-port, --grpc-port and --metrics-port must differ")
        try:
            # Triton's HTTP server takes no host names.
            addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as cause:
            raise ConfigError(f"--host {host!r} is not an address of this machine: {cause}") from None
        return cls(str(min(addresses, key=lambda address: address[0] != socket.AF_INET)[4][0]), enabled)

    def check_free(self) -> None:
        """Triton finds a busy port only after it has loaded its models."""
        for service, port in self.ports.items():
            self.listen(service, port).close()

    def listen(self, service: str, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, port), family=family)
        except OSError as cause:
            raise ConfigError(
                f"cannot listen on {_bracketed(self.host)}:{port}: {os.strerror(cause.errno or 0)}; "
                f"choose another --host or --{service}-port"
            ) from None

    def triton_arguments(self) -> list[str]:
        # The gRPC server and the two HTTP servers spell an IPv6 address differently.
        http_host = f"ipv6:{self.host}" if ":" in self.host else self.host
        arguments = []
        for service, port in self.ports.items():
            address = _bracketed(self.host) if service == "grpc" else http_host
            arguments += [f"--{service}-address={address}", f"--{service}-port={port}"]
        return arguments

    def address(self, service: str) -> str:
        return self.address_at(self.ports[service])

    def triton_address(self, service: str) -> str:
        """Where Triton itself listens, behind the guard. It is for the server's own processes."""
        return self.address(service)

    def address_at(self, port: int) -> str:
        """As a client on this machine spells it."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{_bracketed(host)}:{port}"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host

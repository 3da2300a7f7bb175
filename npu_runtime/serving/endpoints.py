"""The public addresses of the server, and the private sockets of Triton behind them."""

import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from npu_runtime.errors import ConfigError
from npu_runtime.serving.port_flags import PortFlags

# Triton appends a port to any gRPC address, and so to the name of its socket.
_GRPC_SOCKET_PORT = 8001
_WILDCARDS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Endpoints:
    host: str
    # By Triton's name for the service: http, grpc, metrics. A service that is turned off is absent.
    ports: dict[str, int]
    flags: PortFlags
    # Only this user may enter it, so no other client can get around the guard.
    socket_folder: Path
    host_flag: str = "--host"

    @classmethod
    def resolve(
        cls, host: str, ports: dict[str, int], triton_arguments: list[str], socket_folder: Path
    ) -> "Endpoints":
        """Takes account of the arguments that are meant for tritonserver."""
        flags = PortFlags.read(triton_arguments)
        enabled = {service: port for service, port in ports.items() if service in flags.services}
        if len(set(enabled.values())) < len(enabled):
            raise ConfigError("--http-port, --grpc-port and --metrics-port must differ")
        return cls(_resolve_host(host, "--host"), enabled, flags, socket_folder)

    def on_host(self, host: str, flag: str) -> "Endpoints":
        return replace(self, host=_resolve_host(host, flag), host_flag=flag)

    def check_free(self) -> None:
        """Most ports open only after the models have loaded."""
        for service, port in self.ports.items():
            self.listen(service, port).close()

    def listen(self, service: str, port: int) -> socket.socket:
        # Triton's gRPC server takes either wildcard to mean both IPv4 and IPv6.
        is_dual = service == "grpc" and self.host in _WILDCARDS and socket.has_dualstack_ipv6()
        host = "::" if is_dual else self.host
        try:
            return socket.create_server(
                (host, port),
                family=socket.AF_INET6 if ":" in host else socket.AF_INET,
                reuse_port=service in self.flags.shared_ports,
                dualstack_ipv6=is_dual,
            )
        except OSError as cause:
            raise ConfigError(
                f"cannot listen on {_bracketed(self.host)}:{port}: {os.strerror(cause.errno or 0)}; "
                f"choose another {self.host_flag} or --{service}-port"
            ) from None

    def address(self, service: str) -> str:
        return self.address_at(self.ports[service])

    def address_at(self, port: int) -> str:
        """As a client on this machine spells it."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{_bracketed(host)}:{port}"

    def triton_socket(self, service: str) -> Path:
        return self.socket_folder / (f"grpc:{_GRPC_SOCKET_PORT}" if service == "grpc" else service)

    def triton_address(self, service: str) -> str:
        """Where Triton itself listens, as `unix:PATH`. gRPC takes that form, but most HTTP clients do not."""
        return f"unix:{self.triton_socket(service)}"

    def triton_arguments(self) -> list[str]:
        return [
            f"--http-address={self.triton_address('http')}",
            f"--metrics-address={self.triton_address('metrics')}",
            f"--grpc-address={self.triton_address('grpc').rpartition(':')[0]}",
            f"--grpc-port={_GRPC_SOCKET_PORT}",
        ]

    def is_triton_listening(self) -> bool:
        """Triton opens its sockets once its models are loaded."""
        for service in self._triton_services:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(self.triton_socket(service))):
                    return False
        return True

    def remove_triton_sockets(self) -> None:
        """A new Triton cannot listen where an earlier one has left its files."""
        for service in self._triton_services:
            self.triton_socket(service).unlink(missing_ok=True)

    @property
    def _triton_services(self) -> set[str]:
        return {"grpc", *self.ports}


def _resolve_host(host: str, flag: str) -> str:
    """Prefers IPv4."""
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as cause:
        raise ConfigError(f"{flag} {host!r} is not an address of this machine: {cause}") from None
    return str(min(addresses, key=lambda address: address[0] != socket.AF_INET)[4][0])


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host

"""The flags of tritonserver that concern its public ports, which the guard holds in its place."""

import argparse
import ssl
from dataclasses import dataclass

from npu_runtime.errors import ConfigError

SERVICES = ("http", "grpc", "metrics")

_SWITCH_VALUES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


@dataclass(frozen=True)
class PortFlags:
    services: frozenset[str]
    # The services whose port other servers may listen on too.
    shared_ports: frozenset[str]
    grpc_tls: ssl.SSLContext | None
    # The metadata that the calls of each restricted gRPC protocol must carry.
    grpc_keys: dict[str, list[tuple[str, str]]]
    # The arguments that tritonserver still gets.
    for_triton: tuple[str, ...]

    @classmethod
    def read(cls, triton_arguments: list[str]) -> "PortFlags":
        for argument in triton_arguments:
            flag = argument.partition("=")[0].lower()
            for service in SERVICES:
                if flag in (f"--{service}-port", f"--{service}-address"):
                    raise ConfigError(
                        f"set the {service} address with --host and --{service}-port, before the --"
                    )
        try:
            taken, for_triton = _taken_flags().parse_known_args(triton_arguments)
            shared, _ = _shared_flags().parse_known_args(for_triton)
        except argparse.ArgumentError as cause:
            raise ConfigError(f"after the --, {cause}") from None
        is_allowed = {"http": shared.allow_http, "grpc": taken.allow_grpc, "metrics": shared.allow_metrics}
        is_shared = {"http": taken.reuse_http_port, "grpc": taken.reuse_grpc_port}
        return cls(
            services=frozenset(service for service in SERVICES if is_allowed[service]),
            shared_ports=frozenset(service for service in is_shared if is_shared[service]),
            grpc_tls=_grpc_tls(taken),
            grpc_keys=_grpc_keys(shared.grpc_restricted_protocol),
            for_triton=tuple(for_triton),
        )


def _taken_flags() -> argparse.ArgumentParser:
    """The guard carries these out, and Triton never sees them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    # Triton's private gRPC service stays on, since the guard loads models through it.
    parser.add_argument("--allow-grpc", type=_switch, default=True)
    for flag in ("--reuse-http-port", "--reuse-grpc-port", "--grpc-use-ssl", "--grpc-use-ssl-mutual"):
        parser.add_argument(flag, type=_switch)
    for flag in ("--grpc-server-cert", "--grpc-server-key", "--grpc-root-cert"):
        parser.add_argument(flag, default="")
    return parser


def _shared_flags() -> argparse.ArgumentParser:
    """Triton carries these out, and the guard must know of them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--allow-http", type=_switch, default=True)
    parser.add_argument("--allow-metrics", type=_switch, default=True)
    parser.add_argument("--grpc-restricted-protocol", action="append", default=[])
    return parser


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_VALUES:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return _SWITCH_VALUES[text.lower()]


def _grpc_tls(flags: argparse.Namespace) -> ssl.SSLContext | None:
    # In Triton, --grpc-use-ssl-mutual turns TLS on even when its value is false.
    if not flags.grpc_use_ssl and flags.grpc_use_ssl_mutual is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2"])
    try:
        context.load_cert_chain(flags.grpc_server_cert, flags.grpc_server_key, password="")
    except OSError as cause:
        raise ConfigError(
            f"cannot use --grpc-server-cert {flags.grpc_server_cert!r} "
            f"with --grpc-server-key {flags.grpc_server_key!r}: {cause}"
        ) from None
    if flags.grpc_use_ssl_mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(flags.grpc_root_cert)
        except OSError as cause:
            raise ConfigError(f"cannot use --grpc-root-cert {flags.grpc_root_cert!r}: {cause}") from None
    return context


def _grpc_keys(restrictions: list[str]) -> dict[str, list[tuple[str, str]]]:
    """Each restriction has the form `protocol,protocol:key=value`."""
    keys = {}
    for restriction in restrictions:
        protocols, _, header = restriction.partition(":")
        key, _, value = header.partition("=")
        for protocol in protocols.split(","):
            keys[protocol] = [(f"triton-grpc-protocol-{key.lower()}", value)]
    return keys

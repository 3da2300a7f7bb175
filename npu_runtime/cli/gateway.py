"""The gateway's flags of `triton-npu serve`."""

import argparse
import json
import logging
import os
import re
import ssl
from ipaddress import ip_address
from pathlib import Path

from npu_runtime.cli.arguments import port_number, user_path
from npu_runtime.errors import ConfigError
from npu_runtime.gateway.options import Cors, GatewayOptions, Tls
from npu_runtime.gateway.process import GatewayProcess
from npu_runtime.serving.endpoints import Endpoints

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "TRITON_NPU_API_KEY"
_KEY = re.compile(r"[!-~]+")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")
_NEED_A_PORT = (
    "openai_host",
    "api_key",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_ca_certs",
    "allowed_origins",
    "allowed_methods",
    "allowed_headers",
    "allow_credentials",
)


def add_gateway_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("the gateway, for OpenAI's and Anthropic's clients")
    add = flags.add_argument
    add("--openai-port", type=port_number, metavar="PORT", help="turns the gateway on; default: off")
    add("--openai-host", metavar="HOST", help="the gateway's address; default: that of --host")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"a key that clients must send; default: ${_KEY_VARIABLE}",
    )
    add("--ssl-certfile", type=user_path, metavar="FILE", help="serve HTTPS with this certificate, in PEM")
    add("--ssl-keyfile", type=user_path, metavar="FILE", help="its private key, unless that file holds it")
    add("--ssl-ca-certs", type=user_path, metavar="FILE", help="require a certificate from these authorities")
    add("--allowed-origins", type=_names, metavar="LIST", help="the origins that CORS allows; default: none")
    add("--allowed-methods", type=_names, metavar="LIST", help="the methods that CORS allows; default: *")
    add("--allowed-headers", type=_names, metavar="LIST", help="the headers that CORS allows; default: *")
    add("--allow-credentials", action="store_true", default=None, help="let CORS allow credentials")


def start_gateway(
    arguments: argparse.Namespace, endpoints: Endpoints, engines: Path
) -> GatewayProcess | None:
    """Returns None if it is turned off."""
    port = arguments.openai_port
    if not port:
        if given := [name for name in _NEED_A_PORT if getattr(arguments, name) is not None]:
            raise ConfigError(f"--{given[0].replace('_', '-')} is for the gateway, so it needs --openai-port")
        if _KEY_VARIABLE in os.environ:
            logger.warning("%s protects nothing without --openai-port", _KEY_VARIABLE)
        return None
    if port in endpoints.ports.values():
        raise ConfigError("--openai-port needs a port of its own")
    options = GatewayOptions(
        endpoints.triton_address("grpc"),
        endpoints.triton_socket("metrics") if "metrics" in endpoints.ports else None,
        engines,
        _api_keys(arguments),
        _tls(arguments),
        _cors(arguments),
    )
    if options.api_keys and not ip_address(endpoints.host).is_loopback:
        logger.warning("Triton's own ports need no API key; to expose only the gateway, use --openai-host")
    own = endpoints.on_host(arguments.openai_host, "--openai-host") if arguments.openai_host else endpoints
    url = f"{'https' if options.tls else 'http'}://{own.address_at(port)}/v1"
    return GatewayProcess(own.listen("openai", port), options, url)


def _api_keys(arguments: argparse.Namespace) -> list[str]:
    given = arguments.api_key or ([os.environ[_KEY_VARIABLE]] if _KEY_VARIABLE in os.environ else [])
    if not given and os.environ.get("VLLM_API_KEY"):
        logger.warning("the gateway needs no key, since it reads %s and not VLLM_API_KEY", _KEY_VARIABLE)
    # A key from a file usually ends in a line break.
    keys = [key.strip().removeprefix("\N{BYTE ORDER MARK}") for key in given]
    if not all(map(_KEY.fullmatch, keys)):
        source = "--api-key" if arguments.api_key else _KEY_VARIABLE
        raise ConfigError(f"{source} is empty, or has a space or a character outside ASCII")
    return keys


def _tls(arguments: argparse.Namespace) -> Tls | None:
    tls = Tls(arguments.ssl_certfile, arguments.ssl_keyfile, arguments.ssl_ca_certs)
    if not any(tls):
        return None
    if not tls.certificate:
        raise ConfigError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
    for path in filter(None, tls):
        if not path.is_file():
            raise ConfigError(f"{path} is not a file")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as cause:
        raise ConfigError(
            "--ssl-certfile and --ssl-keyfile must be a certificate and its own key, in PEM and "
            f"without a password: {cause}"
        ) from None
    try:
        if tls.authorities:
            context.load_verify_locations(tls.authorities)
    except OSError as cause:
        raise ConfigError(f"--ssl-ca-certs must hold certificates in PEM: {cause}") from None
    return tls


def _cors(arguments: argparse.Namespace) -> Cors | None:
    if not arguments.allowed_origins:
        if arguments.allowed_methods or arguments.allowed_headers or arguments.allow_credentials:
            raise ConfigError("CORS is off until --allowed-origins names an origin, or *")
        return None
    # Browsers send an origin in lower case and without a path.
    origins = [origin.lower().rstrip("/") for origin in arguments.allowed_origins]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise ConfigError(
                f"--allowed-origins takes * or origins like https://example.com, not {origin!r}"
            )
    methods = [method.upper() for method in arguments.allowed_methods or ["*"]]
    return Cors(origins, methods, arguments.allowed_headers or ["*"], bool(arguments.allow_credentials))


def _names(text: str) -> list[str]:
    """A JSON list, as vLLM takes it, or names with commas between them."""
    if not text.lstrip().startswith("["):
        return text.replace(",", " ").split()
    try:
        return [str(name) for name in json.loads(text)]
    except ValueError as cause:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON list: {cause}") from None

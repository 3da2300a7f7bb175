"""The gateway's process. It serves until its standard input closes, as it does when `serve` ends."""

import asyncio
import logging
import pickle
import resource
import socket
import ssl
import sys

import uvicorn
import uvloop
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from npu_runtime.gateway.options import Cors, GatewayOptions
from npu_runtime.gateway.preparers import Preparers
from npu_runtime.gateway.routes import Routes
from npu_runtime.gateway.upstream import Upstream
from npu_runtime.request_limits import STALL_SECONDS
from npu_runtime.triton.updates import updates_socket

_STOP_SECONDS = 1
# Longer than load balancers keep an idle connection, so that they never reuse one that is just closing.
_KEEP_ALIVE_SECONDS = 75


async def serve(listener: socket.socket, options: GatewayOptions) -> None:
    preparers = Preparers(options.engines)
    await preparers.start()
    upstream = Upstream(options.grpc_address)
    await upstream.listen(updates_socket(options.engines))
    app: ASGIApp = Routes(options, preparers, upstream)
    tls = options.tls
    config = uvicorn.Config(
        _with_cors(app, options.cors) if options.cors else app,
        # httptools has no limit on headers, and loses the body of a request that offers HTTP/2, as Java's do.
        http="h11",
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_STOP_SECONDS,
        ssl_certfile=tls and tls.certificate,
        ssl_keyfile=tls and tls.key,
        ssl_ca_certs=tls and tls.authorities,
        ssl_cert_reqs=ssl.CERT_REQUIRED if tls and tls.authorities else ssl.CERT_NONE,
    )
    server = uvicorn.Server(config)
    loop = asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(sys.stdin)
        server.should_exit = True

    loop.add_reader(sys.stdin, stop)
    # The kernel then closes a connection whose client takes no data for that long.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    try:
        await server.serve([listener])
    finally:
        preparers.close()
        await upstream.close()


def _with_cors(app: ASGIApp, cors: Cors) -> ASGIApp:
    return CORSMiddleware(
        app,
        allow_origins=cors.origins,
        allow_methods=cors.methods,
        allow_headers=cors.headers,
        allow_credentials=cors.allows_credentials,
        expose_headers=["x-request-id", "request-id"],
    )


if __name__ == "__main__":
    logging.basicConfig(format="[gateway] %(message)s")
    # Each client takes a file, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(serve(socket.socket(fileno=int(sys.argv[1])), pickle.load(sys.stdin.buffer)))

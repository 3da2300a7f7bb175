"""The gateway's routes, as an ASGI application. docs/openai.md is the manual."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from typing import Any

import orjson
from starlette.types import Receive, Scope, Send

from npu_runtime.gateway.catalogue import Catalogue, is_adapter
from npu_runtime.gateway.failures import Failure, NotFoundError, Outcomes, UnauthorizedError, WrongMethodError
from npu_runtime.gateway.job import Downloads, Job, PoolingJob
from npu_runtime.gateway.memory import Holding, Memory
from npu_runtime.gateway.options import GatewayOptions
from npu_runtime.gateway.pooling_call import reply_to_pooling
from npu_runtime.gateway.preparers import Preparers
from npu_runtime.gateway.reply import Reply
from npu_runtime.gateway.transport import HttpRequest
from npu_runtime.gateway.upstream import Upstream, read_metrics
from npu_runtime.triton.loaded import LoadedEngine
from npu_runtime.validation import quote

logger = logging.getLogger(__name__)

_POST_ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
    "/v1/embeddings",
    *("/v1/rerank", "/v2/rerank", "/rerank"),
    *("/v1/score", "/score"),
)
# Probes and scrapers need no key, and are neither counted nor logged.
_OPEN_ROUTES = ("/health", "/health/live", "/metrics")
_MODELS = "/v1/models"
_OTHER_ROUTE = "other"
_MOST_LOGGED_KEYS = 100
_FETCHING_THREADS = 16
_PROMETHEUS_TEXT = b"text/plain; version=0.0.4; charset=utf-8"


class Routes:
    def __init__(self, options: GatewayOptions, preparers: Preparers, upstream: Upstream) -> None:
        self._catalogue = Catalogue(options.engines)
        self._api_keys = [key.encode() for key in options.api_keys]
        self._metrics_socket = options.metrics_socket
        self._preparers = preparers
        self._upstream = upstream
        self._fetchers = ThreadPoolExecutor(_FETCHING_THREADS, "npu-fetching")
        self._memory = Memory()
        self._outcomes = Outcomes()
        self._logged_keys: set[str] = set()
        self._started = int(time.time())
        self._handlers: dict[str, Callable[[HttpRequest, str], Awaitable[None]]] = {
            **dict.fromkeys(_POST_ROUTES, self._post),
            _MODELS: self._models,
            "/health": self._health,
            "/health/live": self._live,
            "/metrics": self._metrics,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive, send, Holding(self._memory))
        route = _MODELS if request.path.startswith(f"{_MODELS}/") else request.path.rstrip("/")
        if route not in self._handlers:
            route = _OTHER_ROUTE
        try:
            await self._dispatch(request, route)
        except Exception as error:
            if route not in _OPEN_ROUTES:
                self._outcomes.count_failure(route, request.id, error)
            if not request.has_answered:
                await request.refuse(Failure.of(error))
        else:
            if route not in _OPEN_ROUTES:
                self._outcomes.count_success(route)
        finally:
            request.holding.release()

    async def _dispatch(self, request: HttpRequest, route: str) -> None:
        if route not in _OPEN_ROUTES:
            self._check_key(request)
        if route == _OTHER_ROUTE:
            raise NotFoundError(f"there is no route {quote(request.path)}")
        methods = ("POST",) if route in _POST_ROUTES else ("GET", "HEAD")
        if request.method not in methods:
            raise WrongMethodError(f"{route} takes the method {methods[0]}")
        await self._handlers[route](request, route)

    def _check_key(self, request: HttpRequest) -> None:
        """OpenAI's clients send the key as a bearer token, and Anthropic's in a header of its own."""
        if not self._api_keys:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = [request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        sent = [each.strip().encode("latin-1") for each in given]
        if not any(hmac.compare_digest(each, key) for each in sent for key in self._api_keys):
            raise UnauthorizedError("the API key is wrong" if any(sent) else "the request has no API key")

    async def _post(self, request: HttpRequest, route: str) -> None:
        self._catalogue.check_serving()
        result = await self._prepare(request, route)
        if isinstance(result, bytes):
            await request.answer(result)
        elif isinstance(result, PoolingJob):
            await reply_to_pooling(request, result, self._upstream)
        else:
            await Reply(request, result).run(self._upstream)

    async def _prepare(self, request: HttpRequest, route: str) -> Job | PoolingJob | bytes:
        body = await request.read_body(self._catalogue.body_limits())
        result, unknown_keys = await self._preparers.prepare(route, request.id, body.copy())
        self._log_unknown(unknown_keys)
        if isinstance(result, Downloads):
            fetched = await self._fetch(result)
            request.holding.resize(sum(map(len, [*body, *fetched.values()])), result.limits)
            result, _ = await self._preparers.prepare(route, request.id, body, fetched)
        assert not isinstance(result, Downloads)
        return result

    async def _fetch(self, downloads: Downloads) -> dict[str, bytes]:
        # Imported here, since most servers fetch nothing.
        from npu_runtime.images.fetching import fetch_images

        arguments = (downloads.urls, downloads.hosts, downloads.limits)
        return await asyncio.get_running_loop().run_in_executor(self._fetchers, fetch_images, *arguments)

    def _log_unknown(self, keys: list[str]) -> None:
        for key in keys:
            if key not in self._logged_keys and len(self._logged_keys) < _MOST_LOGGED_KEYS:
                self._logged_keys.add(key)
                logger.warning("a request has the unknown key %s, which is ignored", key)

    async def _models(self, request: HttpRequest, route: str) -> None:
        self._catalogue.check_serving()
        if name := request.path.removeprefix(_MODELS)[1:]:
            await request.answer(orjson.dumps(self._describe(*self._catalogue.find(name))))
            return
        # A folder of adapters may be slow to list, and the streams would wait meanwhile.
        served = self._catalogue.engines() | await asyncio.to_thread(self._catalogue.adapters)
        models = [self._describe(name, engine) for name, engine in served.items()]
        await request.answer(orjson.dumps({"object": "list", "data": models, "has_more": False}))

    def _describe(self, name: str, engine: LoadedEngine) -> dict[str, Any]:
        parent = {"parent": engine.name} if is_adapter(name, engine) else {}
        # The name of a folder may hold bytes that are no UTF-8.
        name = name.encode(errors="replace").decode()
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "triton-npu",
            "max_model_len": engine.max_model_len,
            **parent,
            # Anthropic's clients read these.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started, timezone.utc),
        }

    async def _health(self, request: HttpRequest, route: str) -> None:
        self._catalogue.check_health()
        await request.answer(b'{"status":"ready"}')

    async def _live(self, request: HttpRequest, route: str) -> None:
        await request.answer(b'{"status":"live"}')

    async def _metrics(self, request: HttpRequest, route: str) -> None:
        of_triton = await read_metrics(self._metrics_socket) if self._metrics_socket else b""
        await request.answer(of_triton + self._outcomes.exposition().encode(), _PROMETHEUS_TEXT)

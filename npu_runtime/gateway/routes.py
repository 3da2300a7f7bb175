"""OpenAI's routes for models, completions and chat completions. docs/openai.md is the manual."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from npu_runtime.chat.messages import read_messages
from npu_runtime.errors import InvalidRequestError
from npu_runtime.gateway.catalogue import Catalogue
from npu_runtime.gateway.choices import ChatChoice, Choice, Json, TextChoice
from npu_runtime.gateway.reader import THINK_END, THINK_START, AnswerReader
from npu_runtime.gateway.requests import Body, ChatBody, CompletionBody, add_structure
from npu_runtime.gateway.tools import Tools
from npu_runtime.gateway.transport import Reply, json_response, read_body
from npu_runtime.gateway.upstream import Upstream
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import quote


class _Job(NamedTuple):
    body: Body
    engine: str
    prompts: list[Any]
    params: SamplingParams
    choices: list[Choice]


class Routes:
    def __init__(self, catalogue: Catalogue, upstream: Upstream) -> None:
        self._catalogue, self._upstream = catalogue, upstream
        self._started = int(time.time())

    def table(self) -> list[Route]:
        return [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
        ]

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._describe, await self._ready_names()))})

    async def _model(self, request: Request) -> Response:
        await self._engine_named(request.path_params["name"])
        return json_response(self._describe(request.path_params["name"]))

    async def _complete(self, request: Request) -> Reply:
        body, keys = CompletionBody.read(await read_body(request, self._catalogue.body_limits()))
        engine = await self._engine_named(body.model)
        prompts, params = body.prompts(), body.params(keys, self._catalogue.limits(engine))
        choices: list[Choice] = [
            TextChoice(params.logprobs, prompt if body.echo else "")
            for prompt in prompts
            for _ in range(params.n)
        ]
        return self._reply(_Job(body, engine, prompts, params, choices))

    async def _chat(self, request: Request) -> Reply:
        body, keys = ChatBody.read(await read_body(request, self._catalogue.body_limits()))
        engine = await self._engine_named(body.model)
        tools = Tools.read(body.tools, body.tool_choice, body.parallel_tool_calls)
        tokenizer = await asyncio.to_thread(self._catalogue.tokenizer, engine)
        if tools and tools.forced:
            add_structure(keys, {"grammar": tools.grammar(tokenizer.is_added_token)})
        elif tools and not tokenizer.template_knows_tools:
            raise InvalidRequestError(
                "this model's chat template has no place for 'tools'; "
                "leave them out, or force a call with 'tool_choice'"
            )
        params, messages = body.params(keys, self._catalogue.limits(engine)), read_messages(body.messages)
        prompt = await asyncio.to_thread(
            tokenizer.chat_prompt, messages, body.tools or None, body.template_variables()
        )
        is_thinking, is_free = prompt.rstrip().endswith(THINK_START), params.structured_outputs is None
        if is_thinking and not is_free:
            # A structure holds from the first token on, which leaves no room for reasoning.
            prompt += f"\n{THINK_END}\n\n"
        choices: list[Choice] = [
            ChatChoice(params.logprobs, AnswerReader(tools, is_thinking and is_free, may_think=is_free))
            for _ in range(params.n)
        ]
        return self._reply(_Job(body, engine, [prompt], params, choices))

    def _reply(self, job: _Job) -> Reply:
        return Reply(self._answer(job), job.body.stream)

    async def _answer(self, job: _Job) -> AsyncGenerator[Json, None]:
        """The chunks of a stream, or one whole object."""
        body, engine, prompts, params, choices = job
        head = {
            "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
            "object": choices[0].chunk_object if body.stream else choices[0].whole_object,
            "created": int(time.time()),
            "model": body.model,
        }
        usage, wholes = Counter[str](), {}
        async with aclosing(self._upstream.generate(engine, prompts, params, body.stream)) as pieces:
            async for piece in pieces:
                usage.update(prompt_tokens=piece.prompt_tokens, completion_tokens=piece.tokens)
                if body.stream:
                    yield head | {"choices": [choices[piece.choice].chunk(piece)]}
                else:
                    wholes[piece.choice] = choices[piece.choice].whole(piece)
        if not body.stream or body.stream_options.get("include_usage"):
            in_order = [wholes[index] for index in sorted(wholes)]
            yield head | {"choices": in_order, "usage": {**usage, "total_tokens": usage.total()}}

    async def _engine_named(self, name: str) -> str:
        engine = self._catalogue.engines().get(name)
        if engine is None or not await self._upstream.is_ready(engine):
            names = ", ".join(await self._ready_names()) or "none"
            raise HTTPException(404, f"the model {quote(name)} is not served here; those served are: {names}")
        return engine

    async def _ready_names(self) -> list[str]:
        return [
            name
            for name, engine in self._catalogue.engines().items()
            if await self._upstream.is_ready(engine)
        ]

    def _describe(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "triton-npu"}

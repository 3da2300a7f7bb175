"""Turns one of Triton's requests into an exchange, and into work for an engine that generates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from npu_runtime.engine.intake import Intake
from npu_runtime.engine.request import Request
from npu_runtime.engine.stepping import Work
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton import contract
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.exchange import Arrival, BaseExchange, Exchange
from npu_runtime.triton.gateway_exchange import GatewayExchange, GatewayLink
from npu_runtime.triton.pixel_memory import PixelMemory
from npu_runtime.triton.tensors import Inputs

# About 5 ms of tokenizing.
QUICK_BYTES = 16 << 10

SlowWork = Literal["tokenizing", "compiling", "decoding"]


class Received(NamedTuple):
    exchange: BaseExchange
    # Makes the engine's requests.
    prepare: Callable[[], Sequence[Work]]
    # What makes `prepare` too slow for Triton's thread, if anything.
    slow_work: SlowWork | None


class Reception(Protocol):
    def receive(self, arrival: Arrival, inputs: Inputs) -> Received: ...


class GenerationReception:
    def __init__(
        self, intake: Intake, limits: RequestLimits, cancellations: CancelInbox, link: GatewayLink
    ) -> None:
        intake.prepare_for_grammars()
        self._intake = intake
        self._limits = limits
        self._cancellations = cancellations
        self._link = link
        self._pixel_memory = PixelMemory(limits.max_open_pixel_bytes)

    def receive(self, arrival: Arrival, inputs: Inputs) -> Received:
        call = contract.read_call(inputs, self._limits)
        exchange: Exchange
        if call.gateway_tag:
            handle = self._cancellations.new_handle(call.gateway_tag.secret)
            exchange = GatewayExchange(arrival, call, handle, link=self._link)
        else:
            handle = self._cancellations.new_handle() if "cancel_handle" in call.extra_outputs else ""
            exchange = Exchange(arrival, call, handle)
        slow_work: SlowWork | None = None
        if call.images:
            slow_work = "decoding"
        elif call.params.structured_outputs:
            slow_work = "compiling"
        elif call.params.bad_words or call.size > QUICK_BYTES:
            slow_work = "tokenizing"
        params = self._intake.seeded(call.params) if slow_work else call.params
        return Received(exchange, partial(self._prepare, exchange, params), slow_work)

    def _prepare(self, exchange: Exchange, params: SamplingParams) -> list[Request]:
        call = exchange.call
        whole_characters = call.in_tokens and not call.gateway_tag
        requests = self._intake.accept(
            call.prompt,
            params,
            whole_characters,
            call.queueing.priority,
            _as_sources(call.images) if call.images else None,
            partial(self._pixel_memory.reserve, exchange),
        )
        exchange.check_prompt_logprobs(requests[0], self._limits)
        for request in requests:
            request.is_bulk = call.is_bulk
        return requests


def _as_sources(images: Sequence[bytes]) -> list[Any]:
    # Imported here, since most requests have no images.
    from npu_runtime.images.sources import Base64

    return list(map(Base64, images))

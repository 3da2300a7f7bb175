"""Turns one of Triton's requests into an exchange, and into work for an engine that embeds or scores."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from npu_runtime.errors import CancelledError, NpuError
from npu_runtime.pooling.intake import PoolingIntake
from npu_runtime.pooling.request import PoolingRequest
from npu_runtime.request_limits import RequestLimits
from npu_runtime.triton import contract, sending
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.exchange import Arrival, BaseExchange
from npu_runtime.triton.gateway_exchange import GatewayLink
from npu_runtime.triton.pooling_contract import PoolingCall, pooling_response, read_pooling_call
from npu_runtime.triton.reception import QUICK_BYTES, Received
from npu_runtime.triton.tensors import Inputs
from npu_runtime.triton.updates import Acceptance


@dataclass(eq=False)
class PoolingExchange(BaseExchange):
    """Sends exactly one response through Triton, as a model that is not decoupled must."""

    call: PoolingCall
    link: GatewayLink = field(kw_only=True)

    @property
    def has_started(self) -> bool:
        return any(request.started_at for request in self.requests)

    @property
    def ended(self) -> bool:
        return bool(self.requests) and self.requests[0].ended

    def acknowledge(self, is_alone: bool) -> None:
        if self.call.gateway_tag:
            self.link.add(str(self.call.gateway_tag), Acceptance(self.cancel_handle, is_alone))

    def take_response(self, error: NpuError | None = None) -> Any:
        request: PoolingRequest = self.requests[0]
        response = pooling_response(self.call, request.answer(), request.num_tokens)
        # After a response that did not fit, Triton would take no error from a model that is not decoupled.
        sending.check_room(response, "send fewer texts at once")
        return response

    def cancellation_response(self) -> Any:
        return contract.error_response(CancelledError(), self.arrival.names_error_code)


class PoolingReception:
    def __init__(
        self, intake: PoolingIntake, limits: RequestLimits, cancellations: CancelInbox, link: GatewayLink
    ) -> None:
        self._intake = intake
        self._limits = limits
        self._cancellations = cancellations
        self._link = link

    def receive(self, arrival: Arrival, inputs: Inputs) -> Received:
        call = read_pooling_call(inputs, self._limits, self._intake.width)
        handle = self._cancellations.new_handle(call.gateway_tag.secret) if call.gateway_tag else ""
        exchange = PoolingExchange(arrival, call, handle, link=self._link)
        return Received(
            exchange, partial(self._prepare, call), "tokenizing" if call.size > QUICK_BYTES else None
        )

    def _prepare(self, call: PoolingCall) -> list[PoolingRequest]:
        if call.queries is None:
            request = self._intake.embed(call.texts, call.params)
        else:
            request = self._intake.score(call.queries, call.texts, call.params)
        request.priority = call.queueing.priority
        return [request]

"""Parses, checks and tokenizes a request. This runs in a preparer's process, never on the event loop."""

import contextlib
import json
import pickle
import socket
import sys
from typing import Any

from npu_runtime.errors import InvalidRequestError, NpuError, cannot_generate, cannot_pool, loggable_cause
from npu_runtime.gateway.catalogue import Catalogue, check_alive, is_adapter
from npu_runtime.gateway.job import Downloads, Job
from npu_runtime.gateway.preparers import Prepared, Task, frame
from npu_runtime.gateway.requests.body import SAMPLING_KEYS, Body, Context
from npu_runtime.gateway.requests.chat import ChatBody, TokenizeBody
from npu_runtime.gateway.requests.completions import CompletionBody
from npu_runtime.gateway.requests.keys import MOST_KEYS, refuse_or_ignore
from npu_runtime.gateway.requests.messages import CountTokensBody, MessageBody
from npu_runtime.gateway.requests.pooling import POOLING_BODIES, PoolingBody
from npu_runtime.gateway.requests.responses import ResponseBody
from npu_runtime.gateway.requests.tokens import DetokenizeBody
from npu_runtime.gateway.served_model import ServedModel
from npu_runtime.gateway.time_limit import seconds_for, time_limit
from npu_runtime.triton.loaded import LoadedEngine
from npu_runtime.validation import quote

_BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessageBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_KEYS_OF_ROUTE = {route: SAMPLING_KEYS.union(body.model_fields) for route, body in _BODIES.items()}
_ALL_KEYS = frozenset().union(*_KEYS_OF_ROUTE.values())
# Added after _ALL_KEYS, so that the other routes treat a pooling route's key as any unknown key.
_KEYS_OF_ROUTE |= {
    route: body.parameter_keys.union(body.model_fields) for route, body in POOLING_BODIES.items()
}
_WITH_POOLING_KEYS = frozenset().union(*_KEYS_OF_ROUTE.values())


class Preparation:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._models: dict[str, ServedModel] = {}

    def prepare(self, task: Task, data: bytes) -> Prepared:
        given = self._catalogue.body_limits().read_object(data, "the request")
        body, parameters, unknown_keys = read_body(task.route, given)
        name, engine = self._catalogue.find(body.model)
        if engine.task not in body.tasks:
            raise cannot_pool() if engine.task == "generate" else cannot_generate()
        if isinstance(body, PoolingBody):
            job = body.job(engine, task.request_id, name, parameters)
            check_alive(engine)
            return Prepared(job, unknown_keys)
        if is_adapter(name, engine) and parameters.setdefault("lora_name", name) != name:
            raise InvalidRequestError("'model' names an adapter, so leave out 'lora_name'")
        context = Context(task.request_id, name, self._model_of(engine), parameters, task.fetched or {})
        try:
            with time_limit(seconds_for(len(data))):
                result = body.prepare(context)
        except Downloads as downloads:
            return Prepared(downloads, unknown_keys)
        if isinstance(result, Job):
            check_alive(engine)
            return Prepared(result, unknown_keys)
        return Prepared(json.dumps(result, separators=(",", ":")).encode(), unknown_keys)

    def _model_of(self, engine: LoadedEngine) -> ServedModel:
        model = self._models.get(engine.name)
        if model is None or model.engine.loaded_at != engine.loaded_at:
            loaded = self._catalogue.engines()
            self._models = {name: each for name, each in self._models.items() if name in loaded}
            model = ServedModel(engine)
            self._models[engine.name] = model
        return model


def read_body(route: str, given: dict[str, Any]) -> tuple[Body | PoolingBody, dict[str, Any], list[str]]:
    """Returns the body, its parameters for the engine, and the keys that nothing here knows."""
    if len(given) > MOST_KEYS:
        raise InvalidRequestError(f"the request has {len(given)} keys, but the limit is {MOST_KEYS}")
    kind = _BODIES[route] if route in _BODIES else POOLING_BODIES[route]
    known_elsewhere = _ALL_KEYS if route in _BODIES else _WITH_POOLING_KEYS
    # Once a required key is there, a name like it is no mistake.
    present = {key for key, field in kind.model_fields.items() if field.is_required()} | {"model"}
    misspellable = _KEYS_OF_ROUTE[route] - (present & given.keys())
    fields = {}
    parameters = {}
    unknown_keys = []
    for key, value in given.items():
        if value is None:
            continue
        if key in kind.model_fields:
            fields[key] = value
        elif key in kind.parameter_keys:
            parameters[key] = value
        elif refuse_or_ignore(key, value, misspellable, known_elsewhere):
            unknown_keys.append(quote(key))
    return kind.model_validate(fields), parameters, unknown_keys


def main() -> None:
    """Answers tasks until the gateway closes the connection."""
    with socket.socket(fileno=int(sys.argv[1])) as connection, connection.makefile("rb") as messages:
        preparation = Preparation(Catalogue(pickle.load(messages)))
        while messages.peek(1):
            answer: Prepared | NpuError
            task: Task = pickle.load(messages)
            try:
                answer = preparation.prepare(task, messages.read(task.size))
            except NpuError as error:
                answer = error
            except Exception as cause:
                answer = NpuError(f"the request could not be read, {loggable_cause(cause)}")
            connection.sendall(frame(answer))


if __name__ == "__main__":
    # The gateway may end while a task runs.
    with contextlib.suppress(ConnectionError):
        main()

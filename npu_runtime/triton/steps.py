"""The models around the engine in an ensemble. config.pbtxt chooses one by its parameter `step`."""

import contextlib
import json
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.messages import read_messages
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError, InvalidRequestError, NpuError, UnsupportedRequestError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.triton import cancellation
from npu_runtime.triton.contract import NO_ID
from npu_runtime.triton.engine_files import chat_model_of, config_of, context_of, limits_of, tokenizer_of
from npu_runtime.triton.failure_log import FailureLog, id_of
from npu_runtime.triton.repository import MODEL_NAME
from npu_runtime.triton.series import FAILURES, Series, model_labels
from npu_runtime.triton.tensors import Inputs, Interface, failure_of, response_of, strings
from npu_runtime.validation import check_utf8, choose_from, parse_json

if TYPE_CHECKING:
    from npu_runtime.engine.tokenizer import Tokenizer

Outputs = dict[str, NDArray[Any]]
_IDLE_SECONDS = 0.5
_FOR_THE_ENGINE = {
    "sampling_parameters": ("STRING", [1]),
    "stream": ("BOOL", [1]),
    "exclude_input_in_output": ("BOOL", [1]),
    # For the engine's `return_` inputs, since an ensemble has no constants.
    "true": ("BOOL", [1]),
}
_FROM_THE_ENGINE = {"cancel_handle": ("STRING", [1]), "deferred_error": ("STRING", [1])}


class EnsembleStep(ABC):
    interface: ClassVar[Interface]
    is_ready = True

    def __init__(self, config: dict[str, Any], repository: Path, version: str) -> None:
        self._llm = repository / (parameter(config, "llm") or MODEL_NAME)
        self._model_config = config
        self._version = version
        self._failure_log = FailureLog()
        self._failures: Counter[str] = Counter()
        self._series: Series | None = None
        self._busy_until = 0.0

    def execute(self, requests: list[Any]) -> list[Any]:
        self._busy_until = math.inf
        try:
            self._register_metrics()
            return [self._answer(request) for request in requests]
        finally:
            self._busy_until = time.monotonic()

    def drain(self) -> bool:
        """Returns once the step has been idle for a moment, with whether it had any work meanwhile."""
        asked_at = time.monotonic()
        while time.monotonic() < max(asked_at, self._busy_until) + _IDLE_SECONDS:
            time.sleep(_IDLE_SECONDS / 10)
        return self._busy_until > asked_at

    def close(self) -> None:
        self._failure_log.close()
        if self._series:
            self._series.close()

    @abstractmethod
    def _run(self, inputs: Inputs) -> Outputs: ...

    def _answer(self, request: Any) -> Any:
        arrived_at = time.monotonic()
        try:
            inputs = Inputs(request)
            if "cancel_handle" in inputs and request.is_cancelled():
                # With no error, for the reason that cancellation.py gives.
                cancellation.cancel(inputs.text("cancel_handle"))
            if deferred := inputs.text("deferred_error"):
                # The engine has logged and counted it.
                return failure_of(NpuError(deferred))
            return response_of(self._run(inputs))
        except NpuError as cause:
            error = cause
        except Exception as cause:
            error = NpuError(f"a step of the ensemble failed: {cause}")
            error.__cause__ = cause
        self._failure_log.add(id_of(request), arrived_at, error)
        self._failures[error.reason] += 1
        if self._series:
            self._series.publish(FAILURES, self._failures)
        return failure_of(error)

    def _register_metrics(self) -> None:
        """Only at the first request, since the labels come from the engine, which may load after the step."""
        if self._series is None:
            with contextlib.suppress(ConfigError):
                engine = config_of(self._llm)
                labels = model_labels(self._model_config["name"], self._version, engine, self._llm.name)
                self._series = Series(labels, wants_metrics(self._model_config, engine))
                self._series.add(FAILURES)

    def _parameters(self, inputs: Inputs, limits: RequestLimits) -> dict[str, Any]:
        """No ensemble has an output for `prompt_logprobs`. Those of earlier releases take the key anyway."""
        params = inputs.parameters(limits)
        is_asked = params.pop("prompt_logprobs", None) is not None
        if is_asked and parameter(self._model_config, "prompt_logprobs").lower() == "refuse":
            raise UnsupportedRequestError(
                f"an ensemble cannot return 'prompt_logprobs'; ask the model {self._llm.name} or the gateway"
            )
        return params

    @property
    def _tokenizer(self) -> "Tokenizer":
        return tokenizer_of(self._llm)


def _for_the_engine(params: dict[str, Any], stream: bool, exclude_input: bool) -> Outputs:
    return {
        "sampling_parameters": strings(json.dumps(params)),
        "stream": np.array([stream]),
        "exclude_input_in_output": np.array([exclude_input]),
        "true": np.array([True]),
    }


class ChatTemplate(EnsembleStep):
    """Gives the prompt as text. Only repositories that earlier releases wrote have this step."""

    interface = Interface(
        required={"messages": ("STRING", [1])},
        optional={
            "chat_template_kwargs": ("STRING", [1]),
            "sampling_parameters": ("STRING", [1]),
            "stream": ("BOOL", [1]),
        },
        outputs={"prompt": ("STRING", [1]), **_FOR_THE_ENGINE},
    )

    def _run(self, inputs: Inputs) -> Outputs:
        limits = limits_of(self._llm)
        given = inputs.get("messages")
        limits.check("max_prompt_bytes", len(given), "the prompt is too long: 'messages' has {} bytes")
        messages = parse_json(given, "'messages'", InvalidRequestError)
        prompt = self._write_prompt(messages, inputs.json_object("chat_template_kwargs", limits))
        params = {"max_tokens": None, **self._parameters(inputs, limits)}
        return prompt | _for_the_engine(params, inputs.get("stream", False), exclude_input=True)

    def _write_prompt(self, messages: Any, variables: dict[str, Any]) -> Outputs:
        prompt = self._tokenizer.chat_prompt(read_messages(messages), variables=variables)
        return {"prompt": strings(check_utf8(prompt, "the conversation"))}


class ChatTokens(ChatTemplate):
    """Also gives the prompt as token ids, in which a special token that a user typed is still text."""

    interface = ChatTemplate.interface._replace(
        outputs={"input_ids": ("INT32", [-1]), **ChatTemplate.interface.outputs}
    )

    def _write_prompt(self, messages: Any, variables: dict[str, Any]) -> Outputs:
        prompt = chat_model_of(self._llm).prompt(Conversation(messages, variables=variables))
        return {"input_ids": np.array(prompt.token_ids, np.int32), "prompt": strings(prompt.text)}


class Relay(EnsembleStep):
    """Stands after the engine only to hear of cancellations."""

    interface = Interface(
        required={"text": ("STRING", [-1])},
        optional=_FROM_THE_ENGINE,
        outputs={"text_output": ("STRING", [-1])},
    )

    def _run(self, inputs: Inputs) -> Outputs:
        return {"text_output": inputs.arrays["text"]}


# TensorRT-LLM's tensors that are sampling parameters here, with their types and those names.
_SAMPLING_TENSORS = {
    "min_tokens": ("INT32", "min_tokens"),
    "min_length": ("INT32", "min_tokens"),
    "temperature": ("FP32", "temperature"),
    "top_k": ("INT32", "top_k"),
    "top_p": ("FP32", "top_p"),
    "seed": ("UINT64", "seed"),
    "random_seed": ("UINT64", "seed"),
    "repetition_penalty": ("FP32", "repetition_penalty"),
    "presence_penalty": ("FP32", "presence_penalty"),
    "frequency_penalty": ("FP32", "frequency_penalty"),
    "num_return_sequences": ("INT32", "n"),
}


class Preprocessing(EnsembleStep):
    """Its inputs have the shapes of TensorRT-LLM's, with a batch of one."""

    interface = Interface(
        required={"text_input": ("STRING", [1, 1]), "max_tokens": ("INT32", [1, 1])},
        optional={
            **{name: (kind, [1, 1]) for name, (kind, _) in _SAMPLING_TENSORS.items()},
            **dict.fromkeys(("stream", "exclude_input_in_output"), ("BOOL", [1, 1])),
            # Triton's OpenAI frontend sends these. The counts are always returned.
            **dict.fromkeys(("return_num_input_tokens", "return_num_output_tokens"), ("BOOL", [1, 1])),
            **dict.fromkeys(("stop_words", "bad_words"), ("STRING", [1, -1])),
            **dict.fromkeys(("end_id", "pad_id", "beam_width"), ("INT32", [1, 1])),
        },
        outputs={"input_ids": ("INT32", [-1]), **_FOR_THE_ENGINE},
    )

    def _run(self, inputs: Inputs) -> Outputs:
        if inputs.get("beam_width", 1) != 1:
            raise UnsupportedRequestError("beam search is not supported, so 'beam_width' must be 1")
        limits = limits_of(self._llm)
        text = inputs.prompt("text_input", limits)
        if not (text and (token_ids := self._tokenizer.encode_prompt(text, context_of(self._llm)))):
            raise InvalidRequestError("the prompt is empty")
        stream = inputs.get("stream", False)
        return {
            "input_ids": np.array(token_ids, np.int32),
            **_for_the_engine(
                self._params(inputs, limits), stream, stream or inputs.get("exclude_input_in_output", False)
            ),
        }

    def _params(self, inputs: Inputs, limits: RequestLimits) -> dict[str, Any]:
        params = self._parameters(inputs, limits) | {"max_tokens": inputs.get("max_tokens")}
        params |= {
            name: inputs.get(tensor) for tensor, (_, name) in _SAMPLING_TENSORS.items() if tensor in inputs
        }
        params = {name: value for name, value in params.items() if value or name not in ("top_k", "top_p")}
        if not params.keys() & {"temperature", "top_k", "top_p"}:
            params["temperature"] = 0
        if (end_id := inputs.get("end_id")) is not None:
            params |= {"ignore_eos": True} if end_id < 0 else {"stop_token_ids": [end_id]}
        for name, tensor in (("stop", "stop_words"), ("bad_words", "bad_words")):
            if words := [word for word in inputs.texts(tensor) if word]:
                params[name] = words
        return params


class Postprocessing(EnsembleStep):
    """Needs no state: the engine sends whole characters, and they are decoded as the middle of a text."""

    interface = Interface(
        required={"output_ids": ("INT32", [-1, -1])},
        optional={"includes_prompt": ("BOOL", [1]), **_FROM_THE_ENGINE},
        outputs={"text_output": ("STRING", [-1])},
    )

    def _run(self, inputs: Inputs) -> Outputs:
        at_start, rows = inputs.get("includes_prompt", False), inputs.arrays.get("output_ids", ())
        return {
            "text_output": strings(
                *(self._tokenizer.decode(row[row > NO_ID].tolist(), at_start) for row in rows)
            )
        }


_STEPS: dict[str, type[EnsembleStep]] = {
    "chat_template": ChatTemplate,
    "chat_tokens": ChatTokens,
    "relay": Relay,
    "preprocessing": Preprocessing,
    "postprocessing": Postprocessing,
}


def parameter(config: dict[str, Any], name: str) -> str:
    """From config.pbtxt; empty if it is not set."""
    return str(config.get("parameters", {}).get(name, {}).get("string_value", "")).strip()


def wants_metrics(config: dict[str, Any], engine: EngineConfig) -> bool:
    return not (engine.disable_log_stats or parameter(config, "REPORT_CUSTOM_METRICS").lower() == "false")


def step_of(config: dict[str, Any]) -> type[EnsembleStep] | None:
    """None for an engine."""
    name = parameter(config, "step").lower()
    if name and name not in _STEPS:
        raise ConfigError(f"config.pbtxt: the parameter 'step' is unknown; {choose_from(name, _STEPS)}")
    return _STEPS.get(name)

"""A request that is checked and tokenized, on its way from a preparer to the event loop."""

import json
from array import array
from dataclasses import dataclass

from npu_runtime.errors import InvalidRequestError
from npu_runtime.gateway.answers.writer import Writer
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton.loaded import LoadedEngine


@dataclass(frozen=True)
class Job:
    """Holds its large parts as bytes, which pass between processes without holding up the event loop."""

    engine: str
    limits: RequestLimits
    prompts: list["array[int]"]
    sampling_parameters: bytes
    answers_per_prompt: int
    writer: Writer

    @classmethod
    def of(
        cls,
        engine: LoadedEngine,
        prompts: list[list[int]],
        params: SamplingParams,
        queueing: dict[str, int],
        writer: Writer,
    ) -> "Job":
        """Checks all prompts first, so that a bad prompt is refused before the stream begins."""
        for prompt in prompts:
            if not prompt:
                raise InvalidRequestError("the prompt is empty")
            if len(prompt) >= engine.max_model_len:
                raise InvalidRequestError(
                    f"the prompt is too long: it has {len(prompt)} tokens, and 'max_model_len' is "
                    f"{engine.max_model_len} tokens, which includes the answer"
                )
        keys = params.model_dump(exclude_defaults=True) | queueing
        packed = [array("i", prompt) for prompt in prompts]
        writer.expect(packed, params.n)
        encoded = json.dumps(keys, separators=(",", ":")).encode()
        return cls(engine.name, engine.config.request_limits, packed, encoded, params.n, writer)

    @property
    def size(self) -> int:
        return len(self.sampling_parameters) + sum(len(prompt) * prompt.itemsize for prompt in self.prompts)

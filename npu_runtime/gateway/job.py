"""A request that is checked and tokenized, on its way from a preparer to the event loop."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu_runtime.errors import InvalidRequestError
from npu_runtime.gateway.answers.pooling import PoolingWriter
from npu_runtime.gateway.answers.writer import Writer
from npu_runtime.request_limits import RequestLimits, too_long
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton.loaded import LoadedEngine


class JobImages(NamedTuple):
    token_ids: list[int]  # the prompt with the images' tokens, as the engine will have it
    files: list[bytes]  # in base64


class Downloads(Exception):  # noqa: N818
    """The request must be prepared again, with these images. A preparer never waits for another host."""

    def __init__(self, urls: list[str], hosts: tuple[str, ...], limits: RequestLimits) -> None:
        super().__init__(urls, hosts, limits)
        self.urls = urls
        self.hosts = hosts
        self.limits = limits


@dataclass(frozen=True)
class Job:
    """Holds its large parts as bytes, which pass between processes without holding up the event loop."""

    engine: str
    limits: RequestLimits
    prompts: list["array[int]"]
    sampling_parameters: bytes
    answers_per_prompt: int
    writer: Writer
    # Image files in base64. A job with images has a single prompt, with one placeholder for each image.
    images: Sequence[bytes] = ()

    @classmethod
    def of(
        cls,
        engine: LoadedEngine,
        prompts: list[list[int]],
        params: SamplingParams,
        queueing: dict[str, int],
        writer: Writer,
        images: JobImages | None = None,
    ) -> "Job":
        """Checks all prompts first, so that a bad prompt is refused before the stream begins."""
        for prompt in prompts:
            if not prompt:
                raise InvalidRequestError("the prompt is empty")
            if len(prompt) >= engine.max_model_len:
                raise too_long(f"{len(prompt)} tokens", engine.max_model_len)
        keys = params.model_dump(exclude_defaults=True) | queueing
        packed = [array("i", prompt) for prompt in prompts]
        writer.expect([array("i", images.token_ids)] if images else packed, params.n)
        encoded = json.dumps(keys, separators=(",", ":")).encode()
        files = images.files if images else ()
        return cls(engine.name, engine.config.request_limits, packed, encoded, params.n, writer, files)

    @property
    def size(self) -> int:
        prompt_bytes = sum(len(prompt) * prompt.itemsize for prompt in self.prompts)
        return len(self.sampling_parameters) + prompt_bytes + sum(map(len, self.images))


@dataclass(frozen=True)
class PoolingJob:
    """The engine tokenizes these texts, and checks their parameters."""

    engine: str
    limits: RequestLimits
    # The input that takes the request, and its JSON.
    input_name: str
    content: bytes
    writer: PoolingWriter

    @property
    def size(self) -> int:
        return len(self.content) + self.writer.held_bytes

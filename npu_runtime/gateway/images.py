"""A request's images at the gateway. It reads only their headers, to count tokens, and the engine decodes."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import cannot_see
from npu_runtime.gateway.job import Downloads, JobImages
from npu_runtime.images.fetching import check_urls
from npu_runtime.images.formats import ImageFormat
from npu_runtime.images.prompts import PromptExpander
from npu_runtime.images.sources import urls_among
from npu_runtime.triton.loaded import LoadedEngine


def read_images(
    engine: LoadedEngine,
    tokenizer: Tokenizer,
    token_ids: list[int],
    sources: Sequence[Any],
    fetched: Mapping[str, bytes],
    max_length: int,
) -> JobImages:
    """Raises Downloads if some of the images have yet to be fetched."""
    if engine.image_format is None:
        raise cannot_see(engine.image_absence)
    config = engine.config
    wanted = ImageFormat.from_json(engine.image_format)
    placeholder = tokenizer.text_of([wanted.image_token_id])
    expander = PromptExpander(wanted, config.request_limits, tokenizer.encode_as_written, placeholder)
    expander.check(token_ids, sources)
    urls = urls_among(sources)
    check_urls(urls, config.allowed_media_domains)
    if not fetched.keys() >= set(urls):
        raise Downloads(urls, config.allowed_media_domains, config.request_limits)
    expanded = expander.expand(token_ids, sources, fetched, max_length)
    return JobImages(expanded.token_ids, [b64encode(image.opened.file or b"") for image in expanded.images])

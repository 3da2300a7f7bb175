"""Makes a prompt's images ready for the tower. This is slow, and never runs on the engine's thread."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from npu_runtime.config import EngineConfig
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.images.fetching import fetch_images
from npu_runtime.images.formats import ImageFormat
from npu_runtime.images.prompts import PromptExpander, PromptImage
from npu_runtime.images.resizing import patches_of
from npu_runtime.images.sources import Source, urls_among
from npu_runtime.runner.batch import PlacedImage

# A chat sends its images again in every turn, so this many bytes of resized ones are kept.
_KEPT_BYTES = 256 << 20


class _Resized(NamedTuple):
    key: str
    pixels: bytearray


class ImageIntake:
    """Any thread may use it."""

    def __init__(
        self,
        images: ImageFormat,
        has_mrope: bool,
        tokenizer: Tokenizer,
        config: EngineConfig,
        max_model_len: int,
    ) -> None:
        self._format = images
        self._has_mrope = has_mrope
        self._config = config
        self._max_model_len = max_model_len
        placeholder = tokenizer.text_of([images.image_token_id])
        self._expander = PromptExpander(
            images, config.request_limits, tokenizer.encode_as_written, placeholder
        )
        self._lock = threading.Lock()
        # By the digest of the salt and the file. The least recently used is first.
        self._kept: OrderedDict[bytes, _Resized] = OrderedDict()
        self._kept_bytes = 0

    def place(
        self,
        token_ids: list[int],
        sources: Sequence[Source],
        salt: str | None,
        reserve: Callable[[int], None] | None,
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Returns the prompt with its images' tokens. `reserve` gets their bytes before any is decoded."""
        config = self._config
        self._expander.check(token_ids, sources)
        fetched = fetch_images(urls_among(sources), config.allowed_media_domains, config.request_limits)
        expanded = self._expander.expand(token_ids, sources, fetched, self._max_model_len)
        if reserve:
            reserve(sum(image.layout.tokens for image in expanded.images) * self._format.bytes_per_token)
        # With the salt in every name, no tenant can tell by the time which images another has sent.
        salt_digest = hashlib.sha256((salt or "").encode()).digest()
        placed = []
        rotary_offset = 0
        for image in expanded.images:
            key, pixels = self._resized(image, salt_digest)
            layout = image.layout
            if self._has_mrope:
                # The text after an image goes on from the image's largest row or column.
                rotary_offset += max(layout.rows, layout.columns) - layout.tokens
            tiles = (layout.tiles, layout.rows, layout.columns)
            placed.append(PlacedImage(key, image.begin, image.end, tiles, rotary_offset, pixels))
        return expanded.token_ids, tuple(placed)

    def _resized(self, image: PromptImage, salt_digest: bytes) -> _Resized:
        if image.opened.file is None:
            return self._resize(image, salt_digest)
        name = salt_digest + hashlib.sha256(image.opened.file).digest()
        with self._lock:
            if name in self._kept:
                self._kept.move_to_end(name)
                return self._kept[name]
        resized = self._resize(image, salt_digest)
        with self._lock:
            if self._kept.setdefault(name, resized) is resized:
                self._kept_bytes += len(resized.pixels)
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1].pixels)
        return resized

    def _resize(self, image: PromptImage, salt_digest: bytes) -> _Resized:
        """The key stands for all that the tower sees, so two files of one picture share it."""
        pixels = patches_of(image.opened.decode(), self._format, image.layout)
        digest = hashlib.sha256(salt_digest + repr(tuple(image.layout)).encode())
        digest.update(pixels)
        return _Resized(digest.hexdigest(), pixels)

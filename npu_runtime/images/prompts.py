"""Opens a prompt's images, and puts their tokens in the place of their placeholders. Decodes nothing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npu_runtime.errors import InvalidRequestError
from npu_runtime.images.decoding import OpenedImage, open_images
from npu_runtime.images.formats import Encode, ImageFormat, Layout
from npu_runtime.images.sources import Source, check_count, read_sources
from npu_runtime.request_limits import RequestLimits, too_long


class PromptImage(NamedTuple):
    opened: OpenedImage
    layout: Layout
    # From its first token that the tower fills to its last. Tiles have text between them.
    begin: int
    end: int


class ExpandedPrompt(NamedTuple):
    token_ids: list[int]
    images: list[PromptImage]


class PromptExpander:
    """Any thread may use it."""

    def __init__(self, wanted: ImageFormat, limits: RequestLimits, encode: Encode, placeholder: str) -> None:
        self._format = wanted
        self._limits = limits
        self._encode = encode
        self._placeholder = placeholder

    def check(self, token_ids: list[int], sources: Sequence[Source]) -> None:
        """What can be refused before any image is fetched."""
        check_count(len(sources), self._format.most_images)
        found = token_ids.count(self._format.image_token_id)
        if found != len(sources):
            raise InvalidRequestError(
                f"the request has {len(sources)} images, but its prompt has {found} placeholders; "
                f"it needs one {self._placeholder} for each, and a chat template may drop those of some roles"
            )

    def expand(
        self, token_ids: list[int], sources: Sequence[Source], fetched: Mapping[str, bytes], max_length: int
    ) -> ExpandedPrompt:
        """The prompt must have passed `check`."""
        image_token_id = self._format.image_token_id
        expanded: list[int] = []
        images = []
        copied = 0
        for opened in open_images(read_sources(sources, fetched, self._limits), self._limits):
            place = token_ids.index(image_token_id, copied)
            expanded += token_ids[copied:place]
            copied = place + 1
            layout = self._format.layout_of(*opened.size)
            own = self._format.token_ids(layout, self._encode)
            begin = len(expanded) + own.index(image_token_id)
            expanded += own
            images.append(PromptImage(opened, layout, begin, len(expanded) - own[::-1].index(image_token_id)))
        expanded += token_ids[copied:]
        if len(expanded) >= max_length:
            raise too_long(f"{len(expanded)} tokens with those of its images", max_length)
        return ExpandedPrompt(expanded, images)

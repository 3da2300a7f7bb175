"""How a model wants its images cut up. An image's size alone gives its tokens, so nothing is decoded here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from npu_runtime.errors import InvalidRequestError

CHANNELS = 3
_MOST_ASPECT_RATIO = 200
# The processor of Idefics3 makes no edge longer, whatever its settings say.
_LONGEST_EDGE = 4096

Encode = Callable[[str], list[int]]


class Layout(NamedTuple):
    """The tower sees each of an image's tiles by itself, and makes `rows` times `columns` tokens of it."""

    rows: int
    columns: int
    # The rows and columns of crops, if the image is split. A small copy of the whole image follows them.
    crops: tuple[int, int] = (0, 0)

    @property
    def tiles(self) -> int:
        return math.prod(self.crops) + 1

    @property
    def tokens(self) -> int:
        return self.tiles * self.rows * self.columns


@dataclass(frozen=True)
class ImageFormat(ABC):
    image_token_id: int
    most_images: int  # in one prompt
    patch_size: int
    merge_size: int  # a token stands for a square of patches with this side
    resample: int  # Pillow's number for the filter
    # For each channel, what a pixel's byte is multiplied by, and what is then added.
    scales: list[float]
    shifts: list[float]

    @property
    def token_edge(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def bytes_per_token(self) -> int:
        return CHANNELS * self.token_edge**2

    @property
    @abstractmethod
    def most_tile_tokens(self) -> int: ...

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """Of one image."""

    @abstractmethod
    def layout_of(self, width: int, height: int) -> Layout:
        """As the processor in `transformers` works it out."""

    @abstractmethod
    def token_ids(self, layout: Layout, encode: Encode) -> list[int]:
        """What takes the place of an image's placeholder in a prompt."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(keys: dict[str, Any]) -> "ImageFormat":
        return TiledFormat(**keys) if "tile_edge" in keys else WholeFormat(**keys)


@dataclass(frozen=True)
class WholeFormat(ImageFormat):
    """Qwen's. An image is one tile, which keeps about its size and shape."""

    least_pixels: int
    most_pixels: int

    @property
    def most_tile_tokens(self) -> int:
        return self.most_tokens

    @property
    def most_tokens(self) -> int:
        """Rounding the edges of a small image up, or the short edge of a thin one, can pass `most_pixels`."""
        least, most = (pixels / self.token_edge**2 for pixels in (self.least_pixels, self.most_pixels))
        thin = math.sqrt(most * _MOST_ASPECT_RATIO)
        small = (math.sqrt(least * _MOST_ASPECT_RATIO) + 1) * (math.sqrt(least / _MOST_ASPECT_RATIO) + 1)
        return math.ceil(max(most, thin, small))

    def layout_of(self, width: int, height: int) -> Layout:
        if max(width, height) > _MOST_ASPECT_RATIO * min(width, height):
            raise InvalidRequestError(
                f"an image is {width} by {height} pixels, but this model takes none whose one edge is over "
                f"{_MOST_ASPECT_RATIO} times the other"
            )
        unit = self.token_edge
        edges = (height, width)
        rows, columns = (round(edge / unit) for edge in edges)
        if rows * columns * unit**2 > self.most_pixels:
            shrinking = math.sqrt(height * width / self.most_pixels)
            rows, columns = (max(math.floor(edge / shrinking / unit), 1) for edge in edges)
        elif rows * columns * unit**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (height * width))
            rows, columns = (math.ceil(edge * growth / unit) for edge in edges)
        return Layout(rows, columns)

    def token_ids(self, layout: Layout, encode: Encode) -> list[int]:
        return [self.image_token_id] * layout.tokens


@dataclass(frozen=True)
class TiledFormat(ImageFormat):
    """Idefics3's. An image is scaled to `longest_edge`, and then stretched to a whole number of tiles."""

    tile_edge: int
    longest_edge: int
    splits: bool

    @property
    def most_tile_tokens(self) -> int:
        return (self.tile_edge // self.token_edge) ** 2

    @property
    def most_tokens(self) -> int:
        # An odd edge is rounded up.
        crops = -(-min(self.longest_edge + self.longest_edge % 2, _LONGEST_EDGE) // self.tile_edge)
        return self.most_tile_tokens * (crops**2 + 1 if self.splits and crops > 1 else 1)

    def layout_of(self, width: int, height: int) -> Layout:
        side = self.tile_edge // self.token_edge
        if not self.splits:
            return Layout(side, side)
        scaled_width, scaled_height = _with_longest_edge(width, height, self.longest_edge)
        if width >= height:
            scaled_height += scaled_height % 2
        else:
            scaled_width += scaled_width % 2
        size = (max(scaled_width, 1), max(scaled_height, 1))
        if max(size) > _LONGEST_EDGE:
            scaled_width, scaled_height = _with_longest_edge(*size, _LONGEST_EDGE)
            size = (max(scaled_width, 1), max(scaled_height, 1))
        stretched = _with_longest_edge(*size, self._count_tiles(max(size)) * self.tile_edge)
        columns, rows = map(self._count_tiles, stretched)
        return Layout(side, side, (rows, columns) if rows * columns > 1 else (0, 0))

    def token_ids(self, layout: Layout, encode: Encode) -> list[int]:
        rows, columns = layout.crops
        around = "<fake_token_around_image>"
        tile = [self.image_token_id] * self.most_tile_tokens
        token_ids = []
        for row in range(rows):
            for column in range(columns):
                line_break = "\n" if row and not column else ""
                token_ids += _encode_after_token(
                    f"{line_break}{around}<row_{row + 1}_col_{column + 1}>", encode
                )
                token_ids += tile
        before_whole = "\n\n" if rows else ""
        token_ids += _encode_after_token(f"{before_whole}{around}<global-img>", encode)
        return token_ids + tile + encode(around)

    def _count_tiles(self, edge: int) -> int:
        return -(-edge // self.tile_edge)


def _with_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    ratio = width / height
    return (edge, int(edge / ratio)) if width >= height else (int(edge * ratio), edge)


def _encode_after_token(text: str, encode: Encode) -> list[int]:
    """Some tokenizers put a space before the start of a text."""
    return encode(f"<image>{text}")[1:]

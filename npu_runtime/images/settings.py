"""Reads a checkpoint's image processor from its files, with the changes that model.json makes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.images.formats import CHANNELS, ImageFormat, TiledFormat, WholeFormat
from npu_runtime.validation import Settings, read_json_if_present, read_json_object

_USUAL_MOST_IMAGES = 32
# vLLM users set these for videos, which are refused.
_VIDEO_KEYS = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "videos_kwargs")
_BICUBIC, _LANCZOS = 3, 1


class TowerInput(NamedTuple):
    """What config.json says of the images."""

    image_token_id: int
    patch_size: int
    merge_size: int
    tile_edge: int  # 0 if the tower takes an image of any size


class _Section(Settings):
    subject = "the image processor's settings, in its file or in 'mm_processor_kwargs'"
    error = ConfigError


class _Edge(_Section):
    longest_edge: PositiveInt


class _PixelRange(_Section):
    """transformers has these names for the least and the most pixels."""

    shortest_edge: PositiveInt = 56 * 56
    longest_edge: PositiveInt = 28 * 28 * 1280


class _Processor(_Section):
    """The defaults here and in the subclasses are those of `transformers`."""

    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    do_convert_rgb: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    resample: int = Field(default=_LANCZOS, ge=0, le=5)

    @field_validator("image_mean", "image_std", mode="before")
    @classmethod
    def _repeat_for_each_channel(cls, given: Any) -> Any:
        return [given] * CHANNELS if isinstance(given, int | float) else given

    @field_validator("do_resize")
    @classmethod
    def _require_resizing(cls, resizes: bool) -> bool:
        if not resizes:
            raise ValueError("images are always resized")
        return resizes

    def normalisation(self) -> tuple[list[float], list[float]]:
        factor = self.rescale_factor if self.do_rescale else 1
        if not self.do_normalize:
            return [factor] * CHANNELS, [0.0] * CHANNELS
        pairs = zip(self.image_mean, self.image_std, strict=True)
        return [factor / spread for spread in self.image_std], [-mean / spread for mean, spread in pairs]


class _QwenProcessor(_Processor):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)
    resample: int = Field(default=_BICUBIC, ge=0, le=5)
    size: _PixelRange = _PixelRange()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    patch_size: PositiveInt | None = None
    merge_size: PositiveInt | None = None
    temporal_patch_size: Literal[1, 2] = 2


class _Idefics3Processor(_Processor):
    size: _Edge = _Edge(longest_edge=4 * 364)
    max_image_size: _Edge = _Edge(longest_edge=364)
    do_image_splitting: bool = True
    do_pad: bool = True
    image_seq_len: PositiveInt | None = None


class _Counts(Settings):
    subject = "model.json, in 'limit_mm_per_prompt'"
    error = ConfigError

    image: NonNegativeInt = _USUAL_MOST_IMAGES
    # Neither is ever accepted.
    video: Any = None
    audio: Any = None

    @field_validator("image", mode="before")
    @classmethod
    def _take_count(cls, given: Any) -> Any:
        """vLLM's other keys here only size the images of its profile run."""
        return given.get("count", _USUAL_MOST_IMAGES) if isinstance(given, dict) else given


_Kind = TypeVar("_Kind", bound=_Processor)


def most_images(config: EngineConfig) -> int:
    return _Counts.model_validate(config.limit_mm_per_prompt).image


def read_processor_files(folder: Path) -> dict[str, Any] | None:
    """Returns None if the folder has no image processor. transformers 5 saves it inside the other file."""
    own_path = folder / "preprocessor_config.json"
    outer = read_json_if_present(folder / "processor_config.json")
    if isinstance(own := outer.get("image_processor"), dict):
        return outer | own
    return outer | read_json_object(own_path) if own_path.exists() else None


def image_format(stored: Mapping[str, Any], tower: TowerInput, config: EngineConfig) -> ImageFormat:
    if tower.tile_edge:
        return _tiled_format(_validate(_Idefics3Processor, stored, config), tower, most_images(config))
    return _whole_format(_validate(_QwenProcessor, stored, config), tower, most_images(config))


def _validate(kind: type[_Kind], stored: Mapping[str, Any], config: EngineConfig) -> _Kind:
    """A file may hold any notes, but a key of model.json is honoured or refused."""
    given = {key: value for key, value in config.mm_processor_kwargs.items() if key not in _VIDEO_KEYS}
    nested = given.get("images_kwargs")
    if isinstance(nested, dict):
        del given["images_kwargs"]
        given |= nested
    keys = {key: value for key, value in stored.items() if key in kind.model_fields}
    if isinstance(keys.get("size"), dict):
        keys["size"] = {key: value for key, value in keys["size"].items() if value is not None}
    if isinstance(size := given.get("size"), dict):
        given["size"] = {**keys["size"], **size} if isinstance(keys.get("size"), dict) else size
        # The file's older names would outrank it.
        for name, older in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
            if name in size:
                keys.pop(older, None)
    return kind.model_validate(keys | given)


def _whole_format(processor: _QwenProcessor, tower: TowerInput, images: int) -> WholeFormat:
    _check_agrees("patch_size", processor.patch_size, tower.patch_size)
    _check_agrees("merge_size", processor.merge_size, tower.merge_size)
    return WholeFormat(
        tower.image_token_id,
        images,
        tower.patch_size,
        tower.merge_size,
        processor.resample,
        *processor.normalisation(),
        least_pixels=processor.min_pixels or processor.size.shortest_edge,
        most_pixels=processor.max_pixels or processor.size.longest_edge,
    )


def _tiled_format(processor: _Idefics3Processor, tower: TowerInput, images: int) -> TiledFormat:
    _check_agrees("max_image_size", processor.max_image_size.longest_edge, tower.tile_edge)
    tiled = TiledFormat(
        tower.image_token_id,
        images,
        tower.patch_size,
        tower.merge_size,
        processor.resample,
        *processor.normalisation(),
        tile_edge=tower.tile_edge,
        longest_edge=processor.size.longest_edge,
        splits=processor.do_image_splitting,
    )
    _check_agrees("image_seq_len", processor.image_seq_len, tiled.most_tile_tokens)
    return tiled


def _check_agrees(key: str, given: int | None, implied: int) -> None:
    if given not in (None, implied):
        raise ConfigError(f"the image processor's {key!r} is {given}, but config.json implies {implied}")

"""Resizes an image with the PIL processors of `transformers`, and orders its patches for the tower.

The pixels stay bytes, which take a quarter of the memory while a request waits. The tower normalises them.
"""

import threading
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from npu_runtime.errors import NpuError, UnsupportedRequestError
from npu_runtime.images.formats import CHANNELS, ImageFormat, Layout, TiledFormat, WholeFormat

_ONLY_RESIZING = {"do_rescale": False, "do_normalize": False, "do_convert_rgb": False}
# The lazy modules of transformers can fail when several threads import them at once.
_importing = threading.Lock()


def patches_of(image: Image.Image, wanted: ImageFormat, layout: Layout) -> bytearray:
    """Returns [tiles, rows, columns, merge_size, merge_size, channels, patch_size, patch_size]."""
    planes = np.asarray(image).transpose(2, 0, 1)
    if isinstance(wanted, WholeFormat):
        patches, found = _resize_whole(planes, wanted)
    else:
        assert isinstance(wanted, TiledFormat)
        patches, found = _split(planes, wanted)
    if found != layout:
        raise NpuError(f"the image processor of transformers gave {found}, where {layout} was expected")
    pixels = bytearray(patches.size)
    np.frombuffer(pixels, np.uint8).reshape(patches.shape)[...] = patches
    return pixels


def _resize_whole(planes: NDArray[np.uint8], wanted: WholeFormat) -> tuple[NDArray[Any], Layout]:
    processor = _processor_class("qwen2_vl", "Qwen2VLImageProcessorPil")(
        size={"shortest_edge": wanted.least_pixels, "longest_edge": wanted.most_pixels},
        resample=wanted.resample,
        patch_size=wanted.patch_size,
        merge_size=wanted.merge_size,
        temporal_patch_size=1,
        **_ONLY_RESIZING,
    )
    result = processor([planes], input_data_format="channels_first")
    _, rows, columns = (int(patches) // wanted.merge_size for patches in result["image_grid_thw"][0])
    return np.asarray(result["pixel_values"]), Layout(rows, columns)


def _split(planes: NDArray[np.uint8], wanted: TiledFormat) -> tuple[NDArray[Any], Layout]:
    processor = _processor_class("idefics3", "Idefics3ImageProcessorPil")(
        size={"longest_edge": wanted.longest_edge},
        max_image_size={"longest_edge": wanted.tile_edge},
        resample=wanted.resample,
        do_image_splitting=wanted.splits,
        do_pad=False,
        **_ONLY_RESIZING,
    )
    result = processor([[planes]], input_data_format="channels_first", return_row_col_info=True)
    side = wanted.tile_edge // wanted.token_edge
    edge = (side, wanted.merge_size, wanted.patch_size)
    tiles = np.stack(result["pixel_values"][0]).reshape(-1, CHANNELS, *edge, *edge)
    crops = (result["rows"][0][0], result["cols"][0][0])
    return tiles.transpose(0, 2, 5, 3, 6, 1, 4, 7), Layout(side, side, crops)


def _processor_class(family: str, name: str) -> Any:
    """Imported by its module, since the automatic classes take torchvision wherever it is installed."""
    module = f"transformers.models.{family}.image_processing_pil_{family}"
    try:
        with _importing:
            return getattr(import_module(module), name)
    except ModuleNotFoundError as cause:
        if cause.name != module:
            raise
        raise UnsupportedRequestError(
            "the server's transformers is too old for images; run `pip install 'transformers>=5.20,<6'`"
        ) from None

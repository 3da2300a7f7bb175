"""Opens image files, which reads only their headers, and decodes them once those have passed the limits."""

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from npu_runtime.errors import InvalidRequestError, NpuError, UnsupportedRequestError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.validation import quote

# Pillow knows dozens more, whose decoders have seen less use. One of them starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
# By EXIF's orientation. From 5 on, the edges change places.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


class OpenedImage:
    def __init__(self, given: Any, name: str, limits: RequestLimits) -> None:
        """`given` is a file's bytes, or one of Pillow's images."""
        if not isinstance(given, bytes | Image.Image):
            raise InvalidRequestError(
                f"{name} must be a URL, bytes, a Path or a PIL image, not {quote(given)}"
            )
        self.file = given if isinstance(given, bytes) else None
        self._given = given
        self._name = name
        with self._explaining_damage():
            image = self._open()
            limits.check("max_image_pixels", image.width * image.height, f"{name} has {{}} pixels")
            if not image.width * image.height:
                raise InvalidRequestError(f"{name} has no pixels")
            # The further frames of a camera's JPEG are previews or depth maps.
            if self.file and image.format != "MPO" and getattr(image, "is_animated", False):
                raise UnsupportedRequestError(f"{name} is an animation, so send one of its frames")
            if self.file is None:
                # Some formats show their EXIF only then, and Pillow itself turns a TIFF as it loads it.
                image.load()
            elif image.format == "PNG" and (exif := _last_exif_chunk(self.file)):
                image.info.setdefault("exif", exif)
        self._orientation = _orientation_of(image)
        self.size = image.size[::-1] if self._orientation in _SIDEWAYS else image.size

    def decode(self) -> Image.Image:
        """Returns it upright and in RGB, with white behind whatever is transparent."""
        with self._explaining_damage():
            image = self._open()
            if image.mode.startswith("I;16"):
                # Pillow would clip these to 255, and not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("RGB")
            return (
                image.transpose(_TO_UPRIGHT[self._orientation]) if self._orientation in _TO_UPRIGHT else image
            )

    def _open(self) -> Image.Image:
        """A file is opened anew each time, so that its pixels are freed as soon as they are resized."""
        if isinstance(self._given, bytes):
            return Image.open(io.BytesIO(self._given), formats=_FORMATS)
        return self._given

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except NpuError:
            raise
        except UnidentifiedImageError:
            raise InvalidRequestError(
                f"{self._name} is damaged, or is no JPEG, PNG, WebP, GIF or BMP file"
            ) from None
        except Image.DecompressionBombError:
            raise InvalidRequestError(f"{self._name} has far too many pixels") from None
        except Exception as cause:  # the decoders raise unrelated types
            raise InvalidRequestError(f"{self._name} is damaged: {cause}") from None


def _last_exif_chunk(png: bytes) -> bytes | None:
    """The chunk may follow the pixels, and Pillow would then decode those to find it."""
    start = png.rfind(b"eXIf")
    if start < 0:
        return None
    end = start + 4 + int.from_bytes(png[start - 4 : start], "big")
    # The checksum tells a chunk from pixels that happen to spell its name.
    is_chunk = png[end : end + 4] == zlib.crc32(png[start:end]).to_bytes(4, "big")
    return png[start + 4 : end] if is_chunk else None


def _orientation_of(image: Image.Image) -> Any:
    """An image whose EXIF is damaged stays as it is stored, as it does in any viewer."""
    try:
        # The method of PNG's own class would decode the whole image.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # the parser raises unrelated types
        return 1


def open_images(files: Sequence[Any], limits: RequestLimits) -> list[OpenedImage]:
    return [OpenedImage(file, f"image {number}", limits) for number, file in enumerate(files, start=1)]

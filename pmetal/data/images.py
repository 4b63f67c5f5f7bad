"""Reads images as a viewer shows them: upright, in RGB and on white. Needs the vlm extra."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pmetal.errors import InputError
from pmetal.records import ImageSource, Problem

Size = tuple[int, int]  # width, height

MAX_PIXELS = 80_000_000  # Pillow holds up to 4 bytes a pixel
_MAX_WEBP_PIXELS = 20_000_000  # its decoder holds four copies of the image
_MAX_COPIED_PIXELS = MAX_PIXELS  # in all the copies that converting one image makes
_LARGE_PIXELS = 4_000_000  # a larger image is never decoded beside another
_STRIP_PIXELS = 500_000
_MAX_SIDE = 65_535  # as for a JPEG. A resampling filter takes memory in proportion to a side
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # some others start a program to decode
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_REVERSED = (3, 4, 7, 8)  # those whose top edge is stored last


def read_size(source: ImageSource) -> Size:
    """Returns the image's size when it is upright."""
    with _opened(source) as image:
        width, height = image.size
        # Pillow reports a TIFF's size upright already.
        turned = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return (height, width) if turned and image.format != "TIFF" else (width, height)


def read_image(source: ImageSource) -> Image.Image:
    """Returns the image at its full size."""
    with _opened(source) as stored:
        return _as_rgb(ImageOps.exif_transpose(stored))


def read_resized(source: ImageSource, size: Size, resample: Image.Resampling) -> Image.Image:
    """Returns `read_image(source).resize(size, resample)`, holding about `MAX_PIXELS` at most.

    If copies of the whole image would exceed that, it is turned, converted and narrowed one strip
    at a time. That changes only the rounding.
    """
    with _opened(source) as stored:
        stored.load()  # which turns a TIFF upright
        orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
        copies = (
            4 if stored.has_transparency_data or stored.mode != "RGB" else 1 + (orientation != 1)
        )
        if copies * stored.width * stored.height <= _MAX_COPIED_PIXELS:
            ImageOps.exif_transpose(stored, in_place=True)
            return _as_rgb(stored).resize(size, resample)
        width, height = stored.size[::-1] if orientation in _SIDEWAYS else stored.size
        narrowed = Image.new("RGB", (size[0], height))
        step = max(1, _STRIP_PIXELS // width)
        for start in range(0, height, step):
            end = min(start + step, height)
            box = (start, 0, end, width) if orientation in _SIDEWAYS else (0, start, width, end)
            strip = stored.crop(box)
            strip.getexif()[ExifTags.Base.Orientation] = orientation
            strip = _as_rgb(ImageOps.exif_transpose(strip)).resize((size[0], end - start), resample)
            narrowed.paste(strip, (0, height - end if orientation in _REVERSED else start))
        return narrowed.resize(size, resample)


def check_image(source: ImageSource) -> None:
    """Raises InputError unless the image can be decoded, turned, converted and resized."""
    if max(read_size(source)) > _MAX_SIDE:
        raise InputError(f"An image has a side of over {_MAX_SIDE} pixels. Scale it down.")
    read_resized(source, (1, 1), Image.Resampling.NEAREST)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def bounded(size: Size, longest: int) -> Size:
    """Scales a size down until neither side is over `longest`, keeping the aspect ratio."""
    scale = min(1, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def image_faults(problems: Sequence[Problem]) -> dict[int, str]:
    """Decodes every image once, and returns an error message by index for each bad problem."""
    sources = list(dict.fromkeys(source for problem in problems for source in problem.images))
    faults: dict[ImageSource, str] = {}

    def check(source: ImageSource, max_pixels: int = _LARGE_PIXELS) -> bool:
        """Returns False, without decoding it, for an image of more than `max_pixels`."""
        try:
            with _opened(source) as image:
                if image.width * image.height > max_pixels:
                    return False
                image.draft(None, (1, 1))  # a JPEG is read to its end, at an eighth of its size
                image.load()
                image.getexif()
        except InputError as error:
            faults[source] = str(error)
        return True

    with warnings.catch_warnings():  # Pillow warns about metadata, and about sizes refused here
        warnings.simplefilter("ignore")
        pool = ThreadPoolExecutor(4)
        try:
            checked = list(pool.map(check, sources))
        finally:
            pool.shutdown(cancel_futures=True)
        for source, is_checked in zip(sources, checked, strict=True):
            if not is_checked:
                check(source, MAX_PIXELS)
    firsts = (next(filter(None, map(faults.get, problem.images)), None) for problem in problems)
    return {index: fault for index, fault in enumerate(firsts) if fault}


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Opens an image without decoding it, and turns any failure into an `InputError`."""

    def unusable(reason: str) -> InputError:
        name = "The embedded image" if isinstance(source, bytes) else f"The image {source}"
        return InputError(f"{name} {reason}.")

    try:
        if not isinstance(source, bytes) and not source.is_file():
            raise unusable("is missing. Give its path relative to the dataset's file or folder")
        stream = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(stream, formats=_FORMATS) as image:
            limit = _MAX_WEBP_PIXELS if image.format == "WEBP" else MAX_PIXELS
            if image.width * image.height > limit:
                raise unusable(_too_large(limit))
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise unusable(_too_large(MAX_PIXELS)) from None
    except UnidentifiedImageError:
        raise unusable("is not a JPEG, PNG, WebP, GIF, BMP or TIFF. Save it as one") from None
    except Exception as error:  # Pillow's decoders raise many unrelated types of error
        raise unusable(f"cannot be read ({error!s:.100}). Replace it") from None


def _too_large(limit: int) -> str:
    return f"has over {limit // 10**6} million pixels. Scale it down"

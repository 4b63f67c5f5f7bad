"""Pictures as a viewer shows them: upright, in RGB, on white. Needs Pillow, from the vlm extra."""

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

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # some others start a program to decode
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations
_TOO_LARGE = f"has over {MAX_PIXELS // 10**6} million pixels. Scale it down"


def read_size(source: ImageSource) -> Size:
    with _opened(source) as image:
        width, height = image.size
        # Pillow reports a TIFF's size upright already.
        turned = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        return (height, width) if turned and image.format != "TIFF" else (width, height)


def read_image(source: ImageSource) -> Image.Image:
    with _opened(source) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def bounded(size: Size, longest: int) -> Size:
    """No side is over `longest`, and the aspect is kept."""
    scale = min(1, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def image_faults(problems: Sequence[Problem]) -> dict[int, str]:
    """By the problem's index, why one of its images cannot be used. Decodes each one once."""
    sources = list(dict.fromkeys(source for problem in problems for source in problem.images))
    with warnings.catch_warnings():  # Pillow's are about what is refused here, or about metadata
        warnings.simplefilter("ignore")
        pool = ThreadPoolExecutor(4)
        try:
            faults = dict(zip(sources, pool.map(_fault, sources), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
    firsts = (next(filter(None, map(faults.get, problem.images)), None) for problem in problems)
    return {index: fault for index, fault in enumerate(firsts) if fault}


def _fault(source: ImageSource) -> str | None:
    try:
        with _opened(source) as image:
            image.draft(None, (1, 1))  # a JPEG is read to its end, at an eighth of its size
            ImageOps.exif_transpose(image)
    except InputError as error:
        return str(error)
    return None


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    def refusal(reason: str) -> InputError:
        name = "The embedded image" if isinstance(source, bytes) else f"The image {source}"
        return InputError(f"{name} {reason}.")

    try:
        if not isinstance(source, bytes) and not source.is_file():
            raise refusal("is missing. Give its path relative to the dataset's file")
        stream = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise refusal(_TOO_LARGE)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise refusal(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise refusal("is no JPEG, PNG, WebP, GIF, BMP or TIFF. Save it as one") from None
    except Exception as error:  # Pillow's decoders share no type of error
        raise refusal(f"cannot be read ({error!s:.100}). Replace it") from None

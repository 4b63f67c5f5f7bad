"""Takes the images in chat requests. Only data URIs are read: never a path, and never a URL."""

import base64
import re
import threading
from collections.abc import Iterable
from typing import Any

from pmetal.records import Message

MAX_IMAGES = 32  # in one request
MAX_IMAGE_BYTES = 10 * 2**20
IMAGE_BODY_BYTES = 32 * 2**20  # what a vision model's server adds to the limit on a body

_DATA_URI = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_decoding = threading.Lock()  # a small file can decode to hundreds of megabytes


def image_part(image_url: Any) -> Message:
    """OpenAI's `image_url` as the part that `VisionChat` takes. Raises ValueError if it is bad."""
    url = image_url.get("url") if isinstance(image_url, dict) else image_url
    if not (isinstance(url, str) and (header := _DATA_URI.match(url))):
        raise ValueError(
            "the server opens no path or URL. Send the image as data:image/png;base64,DATA"
        )
    try:
        image = base64.b64decode("".join(url[header.end() :].splitlines()), validate=True)
    except ValueError:
        raise ValueError("the image's data is not base64") from None
    if len(image) > MAX_IMAGE_BYTES:
        raise ValueError(f"an image is over {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down")
    return {"type": "image", "image": image}


def check_images(images: Iterable[bytes]) -> None:
    """Raises InputError for an image that would otherwise fail later, on the engine's thread."""
    from pmetal.data.images import check_image  # which needs the vlm extra

    for image in images:
        with _decoding:
            check_image(image)

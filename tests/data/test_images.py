import io

import numpy as np
import pytest
from PIL import Image

from pmetal.data import images
from pmetal.data.images import image_faults, read_image, read_size
from pmetal.records import Problem
from tests.tiny_vision import picture

RED, WHITE = (255, 0, 0), (255, 255, 255)


def saved(image, format="PNG", **options):
    image.save(encoded := io.BytesIO(), format, **options)
    return encoded.getvalue()


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        pytest.param(saved(plain("RGB", RED), "WEBP"), RED, id="webp"),
        pytest.param(saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), RED, id="cmyk"),
        pytest.param(saved(plain("P", RED)), RED, id="palette"),
        pytest.param(saved(plain("P", RED), transparency=0), WHITE, id="clear palette"),
        pytest.param(saved(plain("RGB", RED), transparency=RED), WHITE, id="colour key"),
        pytest.param(saved(plain("RGBA", (255, 0, 0, 128))), (255, 127, 127), id="half clear"),
        pytest.param(saved(plain("LA", (0, 0))), WHITE, id="clear grey"),
        pytest.param(saved(plain("L", 90), "JPEG"), (90,) * 3, id="grey"),
        pytest.param(saved(plain("I;16", 90 * 256)), (90,) * 3, id="16 bits"),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(source, colour):
    assert image_faults([Problem("", images=(source,))]) == {}
    np.testing.assert_allclose(np.asarray(read_image(source))[4, 4], colour, atol=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_on_its_side_is_measured_and_read_upright(format):
    upright = Image.open(io.BytesIO(picture((60, 40))))
    exif = Image.Exif()
    exif[0x0112] = 6
    source = saved(upright.rotate(90, expand=True), format, exif=exif)
    assert read_size(source) == (60, 40)
    assert abs(np.asarray(read_image(source), int) - upright).mean() < 8


def test_each_fault_is_found_with_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    good = picture((100, 100))
    jpeg = saved(read_image(good), "JPEG")
    sources = {
        tmp_path / "gone.png": "gone.png is missing",
        tmp_path: "is missing",
        b"<html>": "is no JPEG",
        good[: len(good) // 2]: "cannot be read",
        jpeg[:-200]: "cannot be read",
        picture((101, 100)): "million pixels",
    }
    problems = [Problem("", images=(good, source)) for source in sources]
    faults = image_faults([Problem(""), *problems, Problem("", images=(good,))])
    assert list(faults) == [1, 2, 3, 4, 5, 6]
    for fault, expected in zip(faults.values(), sources.values(), strict=True):
        assert expected in fault

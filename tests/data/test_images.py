import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from pmetal.data import images
from pmetal.data.images import image_faults, read_image, read_resized, read_size
from pmetal.records import Problem
from tests.tiny_vision import picture

RED, WHITE = (255, 0, 0), (255, 255, 255)


def saved(image, format="PNG", **options):
    image.save(encoded := io.BytesIO(), format, **options)
    return encoded.getvalue()


def solid(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        pytest.param(saved(solid("RGB", RED), "WEBP"), RED, id="webp"),
        pytest.param(saved(solid("CMYK", (0, 255, 255, 0)), "JPEG"), RED, id="cmyk"),
        pytest.param(saved(solid("P", RED)), RED, id="palette"),
        pytest.param(saved(solid("P", RED), transparency=0), WHITE, id="clear palette"),
        pytest.param(saved(solid("RGB", RED), transparency=RED), WHITE, id="colour key"),
        pytest.param(saved(solid("RGBA", (255, 0, 0, 128))), (255, 127, 127), id="half clear"),
        pytest.param(saved(solid("LA", (0, 0))), WHITE, id="clear grey"),
        pytest.param(saved(solid("L", 90), "JPEG"), (90,) * 3, id="grey"),
        pytest.param(saved(solid("I;16", 90 * 256)), (90,) * 3, id="16 bits"),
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
        b"<html>": "is not a JPEG",
        good[: len(good) // 2]: "cannot be read",
        jpeg[:-200]: "cannot be read",
        picture((101, 100)): "million pixels",
    }
    problems = [Problem("", images=(good, source)) for source in sources]
    faults = image_faults([Problem(""), *problems, Problem("", images=(good,))])
    assert list(faults) == [1, 2, 3, 4, 5, 6]
    for fault, expected in zip(faults.values(), sources.values(), strict=True):
        assert expected in fault


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("TIFF", "RGB")]
)
def test_resizing_in_strips_gives_the_same_pixels_up_to_rounding(
    monkeypatch, orientation, format, mode
):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 500)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 70, 4), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = orientation
    source = saved(noise.convert(mode), format, exif=exif)
    target = (20, 13), Image.Resampling.BICUBIC
    expected = np.asarray(read_image(source).resize(*target), int)
    np.testing.assert_array_equal(read_resized(source, *target), expected)
    monkeypatch.setattr(images, "_MAX_COPIED_PIXELS", 0)
    assert abs(np.asarray(read_resized(source, *target)) - expected).max() <= 2


def test_a_large_image_that_is_cut_short_is_found(monkeypatch):
    monkeypatch.setattr(images, "_LARGE_PIXELS", 0)
    good = picture((100, 100))
    problems = [Problem("", images=(source,)) for source in (good, good[: len(good) // 2])]
    assert list(image_faults(problems)) == [1]


MEASURE = """
import sys
from pathlib import Path
from pmetal.data.images import Image, Problem, image_faults, read_resized

def peak():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

before, paths = peak(), tuple(map(Path, sys.argv[1:]))
assert not image_faults([Problem("", images=paths)])
read_resized(paths[0], (336, 336), Image.Resampling.BICUBIC)
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_large_images_take_the_memory_of_one_decoded_copy(save):
    content = saved(Image.new("RGBA", (8900, 8900), (255, 0, 0, 128)))
    command = [sys.executable, "-c", MEASURE, *(save(f"{n}.png", content) for n in range(3))]
    assert int(subprocess.check_output(command)) < 1.2 * 4 * 8900**2

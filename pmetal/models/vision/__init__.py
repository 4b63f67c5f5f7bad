"""Vision-language models, on mlx-vlm's classes. Its modules need the `vlm` extra."""

from importlib.util import find_spec

from pmetal.errors import InputError

FEATURE_CACHE_BYTES = 512 * 2**20  # the most that encoded images hold on the device


def require_extra() -> None:
    if not (find_spec("mlx_vlm") and find_spec("PIL")):
        raise InputError(
            "--vlm needs mlx-vlm and Pillow. Install pmetal's vlm extra: in its folder, run "
            "`pip install '.[vlm]'`."
        )

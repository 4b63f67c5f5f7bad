"""Image processors, which give each model family's placeholder tokens and features for an image."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from PIL import Image

from pmetal.data.images import Size, bounded, read_resized, read_size
from pmetal.errors import InputError
from pmetal.models import hub
from pmetal.models.families import family_of
from pmetal.records import ImageSource, image_key

Config = dict[str, Any]


class Processor(ABC):
    """Prepares images for one model family. The tokens depend only on an image's size."""

    placeholder: str  # the token whose embedding is replaced by an image feature
    mark: str  # what the family's chat template writes for an image

    def __init__(self, config: Config, options: Config, max_size: int) -> None:
        self._max_size = max_size
        self._mean, self._std = (np.float32(options[f"image_{key}"]) for key in ("mean", "std"))
        self.placeholder_id: int = config["image_token_id"]
        self._grids: dict[Hashable, Size] = {}

    def grid(self, source: ImageSource) -> Size:
        """Returns the columns and rows of cells or tiles that the image is divided into.

        The result is cached, so that a prompt and its features agree even if the file changes.
        """
        if (key := image_key(source)) not in self._grids:
            self._grids[key] = self._grid(read_size(source))
        return self._grids[key]

    @abstractmethod
    def expansion(self, source: ImageSource) -> str:
        """Returns the text that replaces the chat template's single placeholder for this image."""

    @abstractmethod
    def encode(self, model: nn.Module, source: ImageSource) -> mx.array:
        """Runs the vision tower, and returns features of shape [levels, placeholders, hidden].

        Level 0 replaces the placeholders' embeddings. Level n is added to the output of block n.
        """

    @abstractmethod
    def _grid(self, size: Size) -> Size: ...

    def _normalised(self, image: Image.Image) -> np.ndarray:
        return (np.asarray(image, np.float32) / 255 - self._mean) / self._std


class QwenProcessor(Processor):
    """Qwen-VL's processor, which gives one token to each cell of 2 x 2 patches."""

    placeholder = "<|image_pad|>"
    mark = f"<|vision_start|>{placeholder}<|vision_end|>"

    def __init__(self, config: Config, options: Config, max_size: int) -> None:
        super().__init__(config, options, max_size)
        self._patch, self._merge = options["patch_size"], options["merge_size"]
        self._frames, self._cell = options["temporal_patch_size"], self._patch * self._merge
        size = options.get("size") or {}
        self._min_pixels = options.get("min_pixels") or size.get("shortest_edge") or 56 * 56
        self._max_pixels = options.get("max_pixels") or size.get("longest_edge") or math.inf

    def expansion(self, source: ImageSource) -> str:
        return self.placeholder * math.prod(self.grid(source))

    def encode(self, model: nn.Module, source: ImageSource) -> mx.array:
        (columns, rows), patch, merge = self.grid(source), self._patch, self._merge
        size = columns * self._cell, rows * self._cell
        pixels = self._normalised(read_resized(source, size, Image.Resampling.BICUBIC))
        # Reorder to [cell row, cell column, patch row, patch column, colour, frame, y, x].
        pixels = pixels.reshape(rows, merge, patch, columns, merge, patch, 3, 1)
        pixels = pixels.transpose(0, 3, 1, 4, 6, 7, 2, 5).repeat(self._frames, axis=5)
        patches = mx.array(pixels.reshape(rows * columns * merge**2, -1))
        tower = model.vision_tower
        patches = patches.astype(tower.patch_embed.proj.weight.dtype)
        output = tower(patches, mx.array([[1, rows * merge, columns * merge]]))
        features, deeper = output if isinstance(output, tuple) else (output, [])
        return mx.stack([features, *deeper])

    def _grid(self, size: Size) -> Size:
        """Returns the grid that transformers would choose, scaled down to --max-image-size."""
        cell, longest = self._cell, max(1, self._max_size // self._cell)
        cells = [round(side / cell) for side in size]
        area = math.prod(cells) * cell**2
        if not self._min_pixels <= area <= self._max_pixels:
            target, whole = (
                (self._max_pixels, math.floor)
                if area > self._max_pixels
                else (self._min_pixels, math.ceil)
            )
            cells = [whole(side * math.sqrt(target / math.prod(size)) / cell) for side in size]
        if max(cells) > longest:
            cells = [round(side * longest / max(size)) for side in size]
        return max(1, cells[0]), max(1, cells[1])


class IdeficsProcessor(Processor):
    """The processor of Idefics3 and SmolVLM, which resizes the whole image to one square tile.

    An image that is larger than a tile is also cut into a grid of tiles, which come first.
    """

    placeholder = mark = "<image>"
    _EDGE = "<fake_token_around_image>"

    def __init__(self, config: Config, options: Config, max_size: int) -> None:
        self._tile: int = options["max_image_size"]["longest_edge"]
        splits = options.get("do_image_splitting", True)
        largest = options["size"]["longest_edge"] if splits else self._tile
        super().__init__(config, options, min(max_size, largest))
        patches = self._tile // config["vision_config"]["patch_size"]
        self._tile_tokens = self.placeholder * (patches // config.get("scale_factor", 2)) ** 2

    def expansion(self, source: ImageSource) -> str:
        (columns, rows), edge = self.grid(source), self._EDGE
        lines = [
            "".join(f"{edge}<row_{y + 1}_col_{x + 1}>{self._tile_tokens}" for x in range(columns))
            for y in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if columns * rows > 1 else ""
        return f"{tiles}{edge}<global-img>{self._tile_tokens}{edge}"

    def encode(self, model: nn.Module, source: ImageSource) -> mx.array:
        (columns, rows), side, lanczos = self.grid(source), self._tile, Image.Resampling.LANCZOS
        image = read_resized(source, bounded(read_size(source), self._max_size), lanczos)
        image = image.resize((columns * side, rows * side), lanczos)
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners if len(corners) > 1]
        dtype = model.vision_model.embeddings.patch_embedding.weight.dtype
        features = []
        for tile in [*tiles, image.resize((side, side), lanczos)]:
            pixels = mx.array(self._normalised(tile)[None]).astype(dtype)
            features.append(model.connector(model.vision_model(pixels)[0]))
            mx.eval(features)  # so that only one tile's activations are in memory
        return mx.concatenate(features, axis=1)

    def _grid(self, size: Size) -> Size:
        width, height = bounded(size, self._max_size)
        return math.ceil(width / self._tile), math.ceil(height / self._tile)


_PROCESSORS: dict[str | None, type[QwenProcessor | IdeficsProcessor]] = {
    "qwen": QwenProcessor,
    "idefics": IdeficsProcessor,
}


def load_processor(folder: Path, name: str, max_size: int) -> Processor:
    """Returns the model's image processor, or refuses a model whose family has none."""
    config = hub.read_config(folder)
    family, known = config["model_type"], "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, SmolVLM or Idefics3"
    if not config.get("vision_config") or family_of(config).image_processor is None:
        kind = "a vision model that --vlm cannot train" if config.get("vision_config") else None
        raise InputError(
            f"{name} is {kind or 'a text model'} ({family}). "
            f"Do without --vlm and images, or choose a {known} model."
        )
    options = hub.read_optional(folder, "processor_config.json").get("image_processor")
    options = options or hub.read_optional(folder, "preprocessor_config.json")
    try:
        return _PROCESSORS[family_of(config).image_processor](config, options, max_size)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{name} does not say how its images are prepared ({error!r}). Copy in "
            "preprocessor_config.json from the model that it was made from."
        ) from None

"""A dataset in a local folder. It may be a stranger's, so no file outside the folder is read."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from pmetal.data.listing import Listing
from pmetal.data.rows import BadRow
from pmetal.errors import InputError


class DatasetFolder:
    """The folder that the user named, or the one that holds the file that they named."""

    def __init__(self, path: Path) -> None:
        self._path, self._real = path.absolute(), path.resolve()
        # In the Hub client's cache, the files of `snapshots/COMMIT` are links into `blobs`.
        self._blobs = [
            parent.parent / "blobs"
            for parent in self._real.parents
            if parent.name == "snapshots" and parent.parent.name.startswith("datasets--")
        ]

    def listing(self, name: str) -> Listing:
        files = []
        for parent, children, names in os.walk(self._path):
            children[:] = [child for child in children if not child.startswith(".")]
            inside = Path(parent).relative_to(self._path)
            files += [(inside / file).as_posix() for file in names]
        return Listing(name, files, self._card_configs())

    def fetch(self, file: str) -> Path:
        """Returns the path of a listed file, and refuses a link that leaves the folder."""
        if not self._contains(path := self._path / file):
            raise InputError(
                f"{path} is a link to a file outside the dataset's folder. If you trust it, "
                "replace the link with a copy of that file."
            )
        return path

    def locate_image(self, shard: str, written: str) -> Path:
        """Finds an image, whose path starts at the shard's folder or at a folder above it."""
        paths = [self._path / folder / written for folder in PurePosixPath(shard).parents]
        if not (inside := list(filter(self._contains, paths))):
            raise BadRow(
                f"the image {written!r:.100} is outside the dataset's folder, {self._real}; copy "
                "it there, or give --dataset a folder that holds both the rows and the images"
            )
        return next(filter(os.path.isfile, inside), inside[0])

    def _contains(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(map(real.is_relative_to, [self._real, *self._blobs]))

    def _card_configs(self) -> list[dict[str, Any]]:
        """Reads the `configs` in the README's header, which a clone of a Hub dataset has."""
        readme = self._path / "README.md"
        if not readme.is_file() or not self.fetch(readme.name).read_bytes().startswith(b"---"):
            return []
        from huggingface_hub import metadata_load

        try:
            configs = (metadata_load(readme) or {}).get("configs")
        except Exception:  # the Hub client also raises its YAML library's errors
            raise InputError(f"The header of {readme} is not valid YAML. Fix it.") from None
        return [c for c in configs if isinstance(c, dict)] if isinstance(configs, list) else []

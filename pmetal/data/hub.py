"""Lists the files of a dataset on the Hugging Face Hub, and downloads them on demand."""

import json
import logging
import posixpath
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from pmetal.data.listing import Listing
from pmetal.data.rows import BadRow
from pmetal.errors import InputError
from pmetal.files import cache_folder, write_atomically

log = logging.getLogger(__name__)


class HubDataset:
    """A dataset repository, pinned to one commit so that cached files need no request."""

    def __init__(self, repo: str) -> None:
        self._repo = repo
        record = self._describe()
        self._commit = record["commit"]
        self.listing = Listing(repo, record["files"], record["configs"])
        self._files = set(record["files"])

    def fetch(self, file: str) -> Path:
        try:
            return Path(
                hf_hub_download(self._repo, file, repo_type="dataset", revision=self._commit)
            )
        except Exception as error:  # the Hub client also raises its HTTP library's errors
            raise self._access_error(error) or InputError(
                f"Cannot download {file} of {self._repo}: {_first_line(error)}. "
                "Check the network and the free disk space, and try again."
            ) from None

    def locate_image(self, shard: str, written: str) -> Path:
        """Downloads an image, whose path starts at the shard's folder or at a folder above it."""
        for folder in PurePosixPath(shard).parents:
            if (file := posixpath.normpath(folder / written)) in self._files:
                return self.fetch(file)
        raise BadRow(f"the image {written!r:.100} is not a file of {self._repo}")

    def _describe(self) -> dict[str, Any]:
        """Fetches the commit, file list and card configs, or reads the saved ones if offline."""
        saved = cache_folder() / "datasets" / f"{self._repo.replace('/', '--')}.json"
        try:
            info = HfApi().dataset_info(self._repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the same errors as in `fetch`
            if denied := self._access_error(error):
                raise denied from None
            with suppress(OSError, ValueError):
                record = json.loads(saved.read_bytes())
                log.info("The Hub cannot be reached; using the cached copy of %s.", self._repo)
                return record
            raise InputError(
                f"{self._repo} is not a local file or folder, and the Hub cannot be reached "
                f"({_first_line(error)}). Check the path, or the network and HF_HUB_OFFLINE."
            ) from None
        record = {
            "commit": info.sha,
            "files": [file.rfilename for file in info.siblings or []],
            "configs": (info.card_data.get("configs") if info.card_data else None) or [],
        }
        with suppress(OSError):  # the saved listing is only needed by a later offline run
            saved.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(saved, json.dumps(record))
        return record

    def _access_error(self, error: Exception) -> InputError | None:
        if isinstance(error, errors.GatedRepoError):
            return InputError(
                f"The dataset {self._repo} is gated. Accept its terms on its Hub page, "
                "then run `hf auth login`."
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return InputError(
                f"{self._repo} is not a local file or folder, and there is no dataset on the Hub "
                "with that name. For a private dataset, run `hf auth login`."
            )
        return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__

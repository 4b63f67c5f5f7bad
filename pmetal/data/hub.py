"""A dataset on the Hugging Face Hub: its listing, and its files one at a time."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from pmetal.data.splits import Listing
from pmetal.errors import InputError
from pmetal.files import cache_folder, write_atomically

log = logging.getLogger(__name__)


class HubDataset:
    """All files come from one commit, so one that is cached needs no request."""

    def __init__(self, repo: str) -> None:
        self._repo = repo
        record = self._describe()
        self._commit = record["commit"]
        self.listing = Listing(repo, record["files"], record["configs"])

    def fetch(self, file: str) -> Path:
        try:
            return Path(
                hf_hub_download(self._repo, file, repo_type="dataset", revision=self._commit)
            )
        except Exception as error:  # the client's own, and those of whichever HTTP library it uses
            raise self._refusal(error) or InputError(
                f"Cannot download {file} of {self._repo}: {_first_line(error)}. "
                "Check the network and the free disk space, and try again."
            ) from None

    def _describe(self) -> dict[str, Any]:
        saved = cache_folder() / "datasets" / f"{self._repo.replace('/', '--')}.json"
        try:
            info = HfApi().dataset_info(self._repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # as above
            if refusal := self._refusal(error):
                raise refusal from None
            with suppress(OSError, ValueError):
                record = json.loads(saved.read_bytes())
                log.info("The Hub cannot be reached; using the cached copy of %s.", self._repo)
                return record
            raise InputError(
                f"{self._repo} is no file or folder here, and the Hub cannot be reached "
                f"({_first_line(error)}). Check the path, or the network and HF_HUB_OFFLINE."
            ) from None
        record = {
            "commit": info.sha,
            "files": [file.rfilename for file in info.siblings or []],
            "configs": (info.card_data.get("configs") if info.card_data else None) or [],
        }
        with suppress(OSError):  # it only serves a later run with no network
            saved.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(saved, json.dumps(record))
        return record

    def _refusal(self, error: Exception) -> InputError | None:
        if isinstance(error, errors.GatedRepoError):
            return InputError(
                f"The dataset {self._repo} is gated. Accept its terms on its Hub page, "
                "then run `hf auth login`."
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return InputError(
                f"{self._repo} is no file or folder here, and no dataset on the Hub. "
                "Check the name; for a private dataset, run `hf auth login`."
            )
        return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__

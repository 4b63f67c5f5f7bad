"""Downloads a model from the Hub, or finds a complete copy of it in the cache."""

import contextlib
import json
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors

from pmetal.errors import InputError
from pmetal.files import write_atomically
from pmetal.models import folder_checks as checks
from pmetal.models.files import (
    INDEX_FILE,
    SMALL_FILE_PATTERNS,
    STANDARD_FILES,
    WEIGHTS_PATTERN,
    indexed_files,
    read_optional,
    weight_files,
)

_LISTING_TIMEOUT_S = 10
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")


def download(model: str, weights: bool, trust_remote_code: bool) -> Path:
    """Returns the model's snapshot. If the Hub fails, only a complete snapshot will do."""
    try:
        return _fetch(model, weights, trust_remote_code)
    except InputError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cached = hf.try_to_load_from_cache(model, "config.json")
        if not isinstance(cached, str):
            raise InputError(_explain(model, error)) from None
        folder = Path(cached).parent
        if lacking := _lacking(model, folder, weights):
            raise InputError(f"{_explain(model, error)} {folder} lacks {lacking}.") from None
        return folder


def _fetch(model: str, weights: bool, trust_remote_code: bool) -> Path:
    """Fetches the files one by one: `snapshot_download` needs a listing, which mirrors may lack."""
    listed = _listing(model)
    if listed is not None and "config.json" not in listed:
        raise InputError(checks.not_a_model(model, listed))
    folder = Path(hf.hf_hub_download(model, "config.json")).parent

    def fetch(name: str) -> None:
        if hf.try_to_load_from_cache(model, name, revision=folder.name) is None:
            _if_found(lambda: hf.hf_hub_download(model, name, revision=folder.name))

    def fetch_all(names: Collection[str]) -> None:
        pool = ThreadPoolExecutor(8)
        try:
            list(pool.map(fetch, names))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    small = [*STANDARD_FILES, INDEX_FILE]
    if listed is not None:
        small = checks.matching(listed, *SMALL_FILE_PATTERNS)
    if not _manifest(folder).exists():
        _write_manifest(folder, small)
    fetch_all(small)
    _write_manifest(folder, [name for name in small if (folder / name).exists()])  # the rest: 404
    if trust_remote_code:
        fetch_all(checks.own_code(folder) if listed is None else checks.matching(listed, "*.py"))
    checks.check_small_files(model, folder, trust_remote_code)  # before the weights are downloaded

    if listed is None:
        listed = indexed_files(folder)
        if not listed and (weight_files(folder) or _exists(model, "model.safetensors")):
            listed = {"model.safetensors"}
        listed = listed or {name for name in checks.PICKLES if _exists(model, name)}
    if not (shards := checks.matching(listed, WEIGHTS_PATTERN)):
        raise InputError(checks.no_weights(model, listed))
    for name in shards if weights else ():
        fetch(name)  # in this thread, where Ctrl-C stops it
    return folder


def _manifest(snapshot: Path) -> Path:
    """Lists the small files that the snapshot must have, so that it can be checked offline."""
    return snapshot.parent.parent / ".pmetal" / f"{snapshot.name}.json"


def _write_manifest(snapshot: Path, names: list[str]) -> None:
    with contextlib.suppress(OSError):  # a shared cache may be read-only
        _manifest(snapshot).parent.mkdir(exist_ok=True)
        write_atomically(_manifest(snapshot), json.dumps({"files": names}))


def _lacking(model: str, snapshot: Path, weights: bool) -> str | None:
    """Names a file that the snapshot needs, and neither has nor knows to be absent on the Hub."""
    for name in _expected_files(model, snapshot):
        if hf.try_to_load_from_cache(model, name, revision=snapshot.name) is None:
            return name
    if not checks.has_vocabulary(snapshot):
        return "tokenizer.json"
    files = weight_files(snapshot)
    return "its weights" if weights and (not files or checks.missing_shards(files)) else None


def _expected_files(model: str, snapshot: Path) -> list[str]:
    manifest = _manifest(snapshot)
    if names := read_optional(manifest.parent, manifest.name).get("files"):
        return names
    # Another program filled this cache. `snapshot_download` leaves the repository's listing there.
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        tree = {file.path for file in hf.get_cached_repo_tree(model, revision=snapshot.name)}
        return [name for name in STANDARD_FILES if name in tree]
    has_template = "chat_template" in read_optional(snapshot, "tokenizer_config.json")
    has_template |= any((snapshot / name).exists() for name in _TEMPLATE_FILES)
    return ["tokenizer_config.json", *([] if has_template else _TEMPLATE_FILES[:1])]


def _listing(model: str) -> set[str] | None:
    try:
        files = hf.HfApi().model_info(model, timeout=_LISTING_TIMEOUT_S).siblings
    except errors.HfHubHTTPError as error:
        if error.response.status_code >= 500:
            raise
        return None  # a request for a file will show whether the model exists
    return {file.rfilename for file in files} if files else None


def _exists(model: str, name: str) -> bool:
    return _if_found(lambda: hf.get_hf_file_metadata(hf.hf_hub_url(model, name)))


def _if_found(request: Callable[[], object]) -> bool:
    """Makes the request. Only a 404 means that the file is absent: other errors are raised."""
    try:
        request()
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        if _status(error) != 404:
            raise
        return False
    return True


def _status(error: BaseException | None) -> int | None:
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error.response.status_code if error else None


def _explain(model: str, error: Exception) -> str:
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on its Hub page, then run `hf auth login`."
    if status in (401, 404):
        return (
            f"There is no folder {model}, and the Hub has no model of that name. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if status:
        return f"The Hub refused {model} (HTTP {status}). Try again later, or give a folder."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot store {model}: {error}. Make room, or set HF_HOME to another disk."
    return (
        f"Cannot reach the Hub ({type(error).__name__}), and {model} is not all in the cache. "
        "Connect to the network and unset HF_HUB_OFFLINE, or give a folder."
    )

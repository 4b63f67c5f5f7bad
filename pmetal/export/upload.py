"""Uploads an export to the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub as hf

from pmetal.errors import InputError, RunError
from pmetal.models.hub import is_hub_id


def check_upload(repo_id: str) -> None:
    """Checks the repository's id and that there is a token, before the export is written."""
    if not is_hub_id(repo_id):
        raise InputError(f"--repo-id {repo_id!r} is not a Hub id. Write it as owner/name.")
    if hf.get_token() is None:
        raise InputError("Uploading needs a Hub token. Run `hf auth login`, or set HF_TOKEN.")


def upload(folder: Path, repo_id: str, *, public: bool = False) -> str:
    """Uploads the folder, and returns its URL. An existing repository keeps its visibility."""
    api = hf.HfApi()
    try:
        repo = api.create_repo(repo_id, private=not public, exist_ok=True)
        _check_repository(api.model_info(repo.repo_id), folder, public)
        api.upload_folder(repo_id=repo.repo_id, folder_path=folder, commit_message="Add an export")
    except InputError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        raise RunError(
            f"The upload to {repo_id} failed: {error!s:.300}\nThe export is whole in {folder}. "
            "Check the network and that the token may write there, then send it with `hf upload`."
        ) from None
    return str(repo)


def _check_repository(info: hf.ModelInfo, folder: Path, public: bool) -> None:
    remedy = f"Nothing was uploaded; the export is in {folder}."
    if not info.private and not public:
        raise InputError(f"{info.id} is public. Pass --public, or another --repo-id. {remedy}")
    for name in (file.rfilename for file in info.siblings or ()):
        if name.endswith(".safetensors") and "/" not in name and not (folder / name).exists():
            raise InputError(
                f"{info.id} holds other weights ({name}), which would load in place of these. "
                f"Choose another --repo-id. {remedy}"
            )

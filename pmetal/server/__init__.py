"""The OpenAI-compatible chat endpoint."""

import importlib.util

from pmetal.errors import InputError


def require_http(feature: str) -> None:
    """Raises InputError if aiohttp is missing. Call it before importing a module that uses HTTP."""
    if importlib.util.find_spec("aiohttp") is None:
        raise InputError(
            f"{feature} needs aiohttp. Install pmetal's serve extra: in its folder, run "
            "`pip install '.[serve]'`."
        )

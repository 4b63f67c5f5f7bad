"""Masks the values of secret environment variables in text that is stored or shown."""

import functools
import json
import os
import re
from urllib.parse import quote, quote_plus, unquote

MASK = "***"

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:KEYS?|PASS|PAT|AUTH|AUTHORIZATION|BEARER|COOKIE|CREDENTIALS?|DSN|WEBHOOK)(?:_|$)"
    r"|(?:APIKEY|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|_PWD)\d*(?:_|$)"
)
# These variables say where a secret is or how it is used, or they name a tokenizer's token.
_HARMLESS_NAME = re.compile(
    r"_(?:PATH|FILE|DIR|SOCK|NAME|TYPE|MODE|METHOD|LIMIT)$|^GIT_CONFIG_KEY_"
    r"|(?:^|_)(?:BOS|EOS|PAD|UNK|SEP|MASK|STOP)_TOKEN"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_NOT_SECRETS = {"true", "false", "none", "null", "auto", "enabled", "disabled"}
# Such a value also occurs in ordinary text, so it is masked only where it is used as a credential.
_ORDINARY = re.compile(r"[A-Z]?[a-z]{1,7}|[\d.]{1,7}|password|postgres|placeholder|EMPTY")
_CREDENTIAL_LEAD = (
    r"""(?i:(?:key|token|secret|password)["']?\s?[=:]\s?["']?|bearer )|://[^/\s:]*:"""
)
_SHORTEST = 4
_PIECE = 10  # this many characters from either end of a secret identify a truncated copy


def mask_secrets(text: str) -> str:
    """Replaces each secret in `text` with `***`, also where it is URL-encoded or escaped.

    A secret is the value of a variable with a name such as `JUDGE_API_KEY` or `HF_TOKEN`, or the
    password in any variable's URL. Call this before truncating a text, where you can: a piece of
    a secret that is shorter than ten characters is not recognised.
    """
    secrets = _secrets(tuple(os.environ.items()))
    for secret in secrets:
        if secret in text:
            text = re.sub(_pattern(secret), rf"\1{MASK}", text)
    # URLs and paths are left out here, since many of them begin alike.
    long = [s for s in secrets if len(s) > _PIECE and not s.startswith(("http", "/"))]
    text = _mask_beginnings(long, text)
    return _mask_beginnings([secret[::-1] for secret in long], text[::-1])[::-1]


@functools.lru_cache(maxsize=1)
def _secrets(environment: tuple[tuple[str, str], ...]) -> list[str]:
    """Lists every spelling of every secret, longest first, since one may contain another."""
    values = set()
    for name, value in environment:
        if _SECRET_NAME.search(name.upper()) and not _HARMLESS_NAME.search(name.upper()):
            values |= {value.strip(), value.strip().removeprefix("Bearer ")}
            values |= {part for part in re.split(r",\s*", value) if len(part) >= _PIECE}
        for password in _URL_PASSWORD.findall(value):
            values |= {password, unquote(password)}
    secrets = [v for v in values if len(v) >= _SHORTEST and v.lower() not in _NOT_SECRETS]
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    return sorted(spellings, key=lambda spelling: (-len(spelling), spelling))


def _spellings(secret: str) -> set[str]:
    raw = os.fsencode(secret)
    encoded = {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    lower_case = {re.sub("%..", lambda code: code[0].lower(), text) for text in encoded}
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *encoded, *lower_case}


def _pattern(secret: str) -> str:
    """Matches the secret. The first group is the text before it that has to be kept."""
    literal = re.escape(secret)
    if _ORDINARY.fullmatch(secret):
        return rf"({_CREDENTIAL_LEAD}){literal}(?!\w)"
    if len(secret) < _PIECE:  # only as a whole word, which may follow an escape such as %3D
        return rf"((?<![^\W_])|%..|\\n){literal}(?![^\W_])"
    return f"(){literal}"


def _mask_beginnings(secrets: list[str], text: str) -> str:
    """Masks each copy of a secret that has lost its end."""
    for head in dict.fromkeys(secret[:_PIECE] for secret in secrets):
        text, *others = text.split(head)
        for rest in (head + other for other in others):
            length = max(len(os.path.commonprefix([s, rest])) for s in secrets)  # noqa: RUF071
            is_ordinary = re.fullmatch(r"[a-z ]+|(.)\1*", rest[:length])
            text += rest if is_ordinary else MASK + rest[length:]
    return text

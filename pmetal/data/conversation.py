"""Reads conversations into OpenAI's message format, and finds the images that a row refers to.

Until `take_images` has run, an image part holds its source: {"type": "image", "source": ...}.
"""

import base64
import io
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from pmetal.data.cells import cell_text, cleaned
from pmetal.data.columns import is_empty, plain_name
from pmetal.data.rows import BadRow
from pmetal.data.tools import read_calls
from pmetal.records import ImageSource, Message

Locate = Callable[[str], Path]  # finds an image's file from the path that a row gives

_CALL_ROLES = ("functioncall", "toolcall")  # ShareGPT turns whose text is a call, in JSON
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", *_CALL_ROLES], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
    **dict.fromkeys(["toolresponse", "functionresponse"], "tool"),
}
_IMAGE_MARK = re.compile(r"<image[ _]?(\d{0,3})>")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def read_messages(turns: Any) -> list[Message]:
    """Reads OpenAI's or ShareGPT's messages. Their text keeps its outer white space."""
    if isinstance(turns, list) and turns and all(isinstance(turn, list) for turn in turns):
        if len(turns) > 1:  # BFCL's multi-turn rows, which leave out the replies
            raise BadRow(f"the prompt holds {len(turns)} lists of messages; give a row only one")
        turns = turns[0]
    if not isinstance(turns, list | tuple) or not all(isinstance(t, dict) for t in turns):
        raise BadRow(f"the prompt must be text or a list of messages, not {turns!r:.60}")
    # Parquet gives every turn every key, filled with nulls, and pads calls' arguments likewise.
    is_padded = any(t.get("role") == "user" and t.get("tool_calls", 0) is None for t in turns)
    messages: list[Message] = []
    for turn in turns:
        message = _message(turn, is_padded)
        is_call = "tool_calls" in message and not message["content"]
        if is_call and messages and messages[-1]["role"] == "assistant":
            # ShareGPT gives each call a turn of its own.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _message(turn: dict[str, Any], is_padded: bool) -> Message:
    fields = {plain_name(key): value for key, value in turn.items() if value is not None}
    role = fields.get("role", fields.get("from"))
    if (name := plain_name(role)) not in _ROLES:
        raise BadRow(f"a message's role is {role!r:.40}, not system, user, assistant or tool")
    content = fields.get("content", fields.get("value"))
    calls = fields.get("toolcalls") or fields.get("functioncall")
    if name in _CALL_ROLES and not calls:
        content, calls = "", content
    if content is None and calls:
        content = ""
    if _ROLES[name] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str, skipkeys=True)
    if isinstance(content, list | tuple):
        content = [_part(part) for part in content]
        if all(part["type"] == "text" for part in content):
            content = text_of(content)
    elif (content := written_text(content)) is None:
        raise BadRow(f"a message from {role!r} has no text in 'content'")
    message: Message = {"role": _ROLES[name], "content": content}
    if calls and (calls := read_calls(calls, is_padded)):
        message["tool_calls"] = calls
    for key in ("name", "tool_call_id", "reasoning_content", "thinking", "weight", "prefix"):
        if plain_name(key) in fields:
            message[key] = fields[plain_name(key)]
    return message


def written_text(value: Any) -> str | None:
    """As `cell_text`, except that a string keeps the white space at its ends."""
    return cleaned(value) if isinstance(value, str) else cell_text(value)


def ends_in_prefill(messages: list[Message], holds_reply: bool) -> bool:
    """Whether the last message is the start of the assistant's reply, for the model to continue.

    With `holds_reply`, the conversation is expected to end in a whole reply. Then the message
    must be marked `"prefix": true`, as for Mistral's API, or leave a thinking block open.
    """
    last = messages[-1]
    text = last["content"]
    if last["role"] != "assistant" or "tool_calls" in last or not isinstance(text, str):
        return False
    is_open = text.rstrip().endswith("<think>")
    return not is_empty(text) and (not holds_reply or is_open or last.get("prefix") is True)


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": cleaned(part)}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return {"type": "text", "text": cleaned(part["text"])}
    if kind in ("image", "image_url", "input_image"):
        sources = (part.get(key) for key in ("image", "image_url", "url", "path"))
        return {"type": "image", "source": next((s for s in sources if not is_empty(s)), None)}
    raise BadRow(f"a message's part is neither text nor an image: {part!r:.60}")


def text_of(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def parts_of(message: Message) -> list[dict[str, Any]]:
    """A message's content as a list of parts. Plain text is trimmed, as it is when rendered."""
    content = message["content"]
    return [{"type": "text", "text": content.strip()}] if isinstance(content, str) else content


def has_image_mark(text: str) -> bool:
    return bool(_IMAGE_MARK.search(text))


def take_images(messages: list[Message], column: list[Any]) -> list[Any]:
    """Leaves one bare {"type": "image"} for each image, and returns the sources in that order.

    The column's images go where an empty image part or a mark such as <image> or <image2> asks
    for them. The rest go before the user's first words. Changes `messages` in place.
    """
    waiting = dict(enumerate(column, 1))
    for message in messages:
        content = message["content"]
        if isinstance(content, str) and not (column and has_image_mark(content)):
            continue
        parts = []
        for part in parts_of(message):
            if part["type"] == "text":
                parts += _split_at_marks(part["text"], waiting) if column else [part]
            elif part["source"] is None and not waiting:
                raise BadRow("a message has an image part, but the row has no image for it")
            elif part["source"] is None:
                parts.append(part | {"source": waiting.pop(min(waiting))})
            else:  # the column may list the same image again
                waiting = {n: source for n, source in waiting.items() if source != part["source"]}
                parts.append(part)
        message["content"] = parts if any(p["type"] == "image" for p in parts) else text_of(parts)
    if waiting:
        user = next(message for message in messages if message["role"] == "user")
        leading = [{"type": "image", "source": source} for source in waiting.values()]
        user["content"] = leading + parts_of(user)
    return [p.pop("source") for m in messages for p in parts_of(m) if p["type"] == "image"]


def _split_at_marks(text: str, waiting: dict[int, Any]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    words, *rest = _IMAGE_MARK.split(text)
    for digits, after in zip(rest[::2], rest[1::2], strict=True):
        number = int(digits) if digits else min(waiting, default=0)
        if number in waiting:  # MATH-V marks each panel of a single image
            parts.append({"type": "text", "text": words})
            parts.append({"type": "image", "source": waiting.pop(number)})
            words = ""
        words += after
    parts.append({"type": "text", "text": words})
    return [part for part in parts if part["type"] == "image" or part["text"].strip()]


def image_source(value: Any, locate: Locate) -> ImageSource:
    """The file or the bytes of an image that a row gives as a path, a data URI or an object."""
    if isinstance(value, dict):  # Parquet's {"bytes", "path"}, or a chat part's {"url"}
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if hasattr(value, "save"):  # a Pillow image, in rows given in Python
        value.save(encoded := io.BytesIO(), "TIFF" if value.mode == "CMYK" else "PNG")
        return encoded.getvalue()
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise BadRow(f"an image must be a path, a data URI or bytes, not {value!r:.60}")
    text = os.fspath(value).strip()
    if text[:5].lower() == "data:":
        return _data_uri(text)
    if text.startswith("file://"):
        return locate(unquote(text.removeprefix("file://")))
    if _URL.match(text):
        raise BadRow(f"the image {text!r:.100} is a URL; download it and give its path")
    return locate(text.replace("\\", "/"))


def _data_uri(text: str) -> bytes:
    header, _, payload = text.partition(",")
    content = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return content
    content = b"".join(content.split()).rstrip(b"=")
    try:
        return base64.b64decode(content + b"=" * (-len(content) % 4), b"-_", validate=True)
    except ValueError:
        raise BadRow("an image's data URI is not valid base64") from None

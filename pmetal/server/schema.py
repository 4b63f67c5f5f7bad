"""Validates the body of a chat-completion request, and defines the error for a bad one."""

import contextlib
import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from pmetal.records import Message
from pmetal.server.images import MAX_IMAGES, image_part

logger = logging.getLogger(__name__)

_MAX_STOPS = 16
_MAX_DEPTH = 100  # templates and encoders recurse on JSON, and Python's stack is limited
_TOO_DEEP = f"the JSON is nested more than {_MAX_DEPTH} levels deep"


class APIError(Exception):
    """A refused request. The client gets its status, and a body in OpenAI's error format."""

    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


@dataclass(frozen=True)
class ReplyOptions:
    """What is needed to read a reply from its tokens."""

    tools: Sequence[Message] = ()
    stop: Sequence[str] = ()
    earlier_calls: int = 0  # in the conversation, which numbers the ids of the reply's own
    parallel_calls: bool = True  # if false, only the reply's first call is returned


def check_json(value: Any) -> None:
    """Raises ValueError unless `value` is standard JSON that a template can safely recurse on."""
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        lists = (
            v.values() if isinstance(v, dict) else v
            for v in level
            if isinstance(v, dict | list | tuple)
        )
        level = [item for items in lists for item in items]
    if level:
        raise ValueError(_TOO_DEEP)
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        raise ValueError("the JSON has NaN, an infinity or half of a surrogate pair") from None


def _or_ignored(value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        _warn_once(info.field_name, error.errors()[0]["msg"])
        return None


@functools.cache
def _warn_once(field: str, rule: str) -> None:
    logger.warning("A request's %s was ignored. %s.", field, rule)


# For a field that servers disagree on, so that a client written for another is not refused.
_OR_IGNORED = WrapValidator(_or_ignored)


class _Part(BaseModel):
    """Allows unknown fields, because clients send ones that only other servers use."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)


class _FunctionCall(_Part):
    name: str
    arguments: str | dict[str, Any] | None = None

    @field_validator("arguments")
    @classmethod
    def _decode(cls, arguments: Any) -> Any:
        """Decodes the JSON string that clients send, because templates expect an object."""
        try:
            with contextlib.suppress(ValueError):  # text that is not JSON is passed on as it is
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        check_json(arguments)
        return arguments


class _ToolCall(_Part):
    id: str | None = None
    function: _FunctionCall

    def for_template(self) -> Message:
        function = {"name": self.function.name, "arguments": self.function.arguments or {}}
        return {"id": self.id or "", "type": "function", "function": function}


def _content_part(part: Any) -> Message:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if isinstance(part, dict) and part.get("type") == "image_url":
        return image_part(part.get("image_url"))
    raise ValueError("only text and image_url parts are supported")


class ChatMessage(_Part):
    """One message of a conversation, in OpenAI's form."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Message] | None = None  # a list only if it has an image
    tool_calls: Annotated[list[_ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _read_parts(cls, content: Any, info: ValidationInfo) -> Any:
        if not isinstance(content, list):
            if not isinstance(content, str | None):
                raise ValueError("give a string, or a list of parts")
            return content
        parts = list(map(_content_part, content))
        if all("text" in part for part in parts):
            return "".join(part["text"] for part in parts)
        if info.data.get("role") != "user":
            raise ValueError("only a user's message may have an image")
        return parts

    @property
    def images(self) -> list[bytes]:
        parts = self.content if isinstance(self.content, list) else []
        return [part["image"] for part in parts if "image" in part]

    def for_template(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        optional = {
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            "reasoning_content": self.reasoning_content,
        }
        return {"role": role, "content": self.content or ""} | {
            name: value for name, value in optional.items() if value
        }


class _StreamOptions(_Part):
    include_usage: bool | None = None


class _TemplateOptions(_Part):
    enable_thinking: Annotated[bool | None, _OR_IGNORED] = None


class ChatRequest(_Part):
    """The body of a chat-completion request. A field that is null counts as not given."""

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    # Tools stay dicts, because the order of their keys shows in the prompt.
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    stop: list[Annotated[str, Field(max_length=256)]] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: Annotated[Annotated[float, Field(ge=0, le=1)] | None, _OR_IGNORED] = None
    seed: int | None = None
    parallel_tool_calls: Annotated[bool | None, _OR_IGNORED] = None
    chat_template_kwargs: Annotated[_TemplateOptions | None, _OR_IGNORED] = None

    @field_validator("messages")
    @classmethod
    def _few_images(cls, messages: list[ChatMessage]) -> Any:
        if sum(len(message.images) for message in messages) > MAX_IMAGES:
            raise ValueError(f"at most {MAX_IMAGES} images are allowed")
        return messages

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        if isinstance(stop, list) and len(stop) > _MAX_STOPS:
            raise ValueError(f"at most {_MAX_STOPS} stop strings are allowed")
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _named(cls, tools: list[dict[str, Any]] | None) -> Any:
        for function in (tool.get("function") for tool in tools or ()):
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError("each tool needs a function with a name")
        check_json(tools)
        return tools

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or None
            message = f"{param or 'The body'}: {first['msg'].removeprefix('Value error, ')}."
            raise APIError(400, message, "invalid_value", param) from None

    @property
    def conversation(self) -> list[Message]:
        """The messages in the form that chat templates take."""
        return [message.for_template() for message in self.messages]

    @property
    def images(self) -> list[bytes]:
        return [image for message in self.messages for image in message.images]

    @property
    def thinks(self) -> bool | None:
        """The thinking mode that the request asks for, if it asks for one."""
        return self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None

    @property
    def offered_tools(self) -> list[Message]:
        """The tools that the model is shown, after `tool_choice` is applied."""
        if self.tool_choice == "none":
            return []
        chosen = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        name = chosen.get("name") if isinstance(chosen, dict) else None
        tools = self.tools or []
        return [tool for tool in tools if tool["function"]["name"] == name] or tools

    @property
    def reply_options(self) -> ReplyOptions:
        calls = sum(len(message.tool_calls or ()) for message in self.messages)
        parallel = self.parallel_tool_calls is not False
        return ReplyOptions(self.offered_tools, self.stop or (), calls, parallel)

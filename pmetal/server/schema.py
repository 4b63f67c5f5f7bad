"""What a client may ask of the chat endpoint, and how it is told that it may not."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from pmetal.records import Message


class APIError(Exception):
    """Becomes an error in OpenAI's form."""

    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class _Part(BaseModel):
    """Clients send null for what they leave unset, and fields that only other servers know."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)


class _FunctionCall(_Part):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(_Part):
    id: str | None = None
    function: _FunctionCall

    def plain(self) -> Message:
        """Templates expect the arguments as an object, and clients send them as a string."""
        arguments = self.function.arguments or {}
        try:
            parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            parsed = arguments
        function = {"name": self.function.name, "arguments": parsed}
        return {"id": self.id or "", "type": "function", "function": function}


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported")
        return "".join(part["text"] for part in content)

    def plain(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        optional = {
            "tool_calls": [call.plain() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            "reasoning_content": self.reasoning_content,
        }
        return {"role": role, "content": self.content or ""} | {
            name: value for name, value in optional.items() if value
        }


class _StreamOptions(_Part):
    include_usage: bool | None = None


class ChatRequest(_Part):
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None  # as they came: a template shows the keys' order
    tool_choice: str | dict[str, Any] | None = None
    stop: list[Annotated[str, Field(max_length=256)]] | None = Field(None, max_length=16)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _named(cls, tools: list[dict[str, Any]] | None) -> Any:
        for function in (tool.get("function") for tool in tools or ()):
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError("each tool needs a function with a name")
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
        return [message.plain() for message in self.messages]

    @property
    def offered_tools(self) -> list[Message]:
        if self.tool_choice == "none":
            return []
        chosen = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        name = chosen.get("name") if isinstance(chosen, dict) else None
        tools = self.tools or []
        return [tool for tool in tools if tool["function"]["name"] == name] or tools

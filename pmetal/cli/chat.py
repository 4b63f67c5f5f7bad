"""The command line of `pmetal chat`, and its prompt."""

import contextlib
import io
import os
import select
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from pmetal.cli.options import print_json, settings_command
from pmetal.config.commands import ChatSettings
from pmetal.errors import InputError, Interrupted
from pmetal.reporting.chat import ColumnView, ShownReply, StreamView
from pmetal.reporting.notices import say

if TYPE_CHECKING:
    from pmetal.commands.chat.session import ChatSession

_KEYS = "Ctrl-C stops a reply, /new starts again, and Ctrl-D leaves."
_PIPE_SECONDS = 5


@settings_command(ChatSettings, takes_run=True, main_flags=("prompt", "compare", "tools", "image"))
def chat(settings: ChatSettings, as_json: bool) -> None:
    """Talk to a model, under the prompt that it was trained with.

    RUN is a run's folder, an export, or a model's folder or Hugging Face id. With --prompt, or
    text from a pipe, or both, it prints one reply and exits.
    """
    message = _only_message(settings, as_json)
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper):  # a reply may hold any character
        out.reconfigure(errors="replace")
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):  # keeps libraries' prints out of the reply
            from pmetal.commands.chat.session import chatting

            session = stack.enter_context(chatting(settings))
        if message is None:
            _converse(session, settings, out)
        elif as_json:
            replies = {r.name: _as_json(r) for r in session.ask(message, lambda _: None)}
            print_json(replies if settings.compare else replies["model"])
        else:
            _ask(session, message, out)
        if message is not None and session.was_interrupted:
            click.get_current_context().exit(Interrupted.exit_status)


def _only_message(settings: ChatSettings, as_json: bool) -> str | None:
    """A pipe's text, then that of --prompt. None if the user is to type at a terminal."""
    is_terminal = bool(sys.stdin and sys.stdin.isatty())
    if settings.prompt is None and is_terminal:
        if as_json:
            raise InputError("--json prints one reply. Add --prompt TEXT, or drop it.")
        return None
    piped = _piped_text(must_wait=settings.prompt is None) if sys.stdin and not is_terminal else ""
    if not (message := f"{piped.rstrip()}\n\n{settings.prompt or ''}".strip()):
        raise InputError("The message is empty. Give --prompt TEXT, or pipe some text in.")
    return message


def _piped_text(must_wait: bool) -> str:
    """A program that starts this one may leave its input open, and never write to it."""
    with contextlib.suppress(io.UnsupportedOperation):  # a stream in memory is always ready
        if not (must_wait or select.select([sys.stdin], [], [], _PIPE_SECONDS)[0]):
            say(
                f"Warning: Nothing was piped in for {_PIPE_SECONDS} s, so only --prompt is sent. "
                "Save slow input to a file first. To skip this wait, add < /dev/null."
            )
            return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("The piped text is not UTF-8. Convert it with iconv.") from None


def _converse(session: "ChatSession", settings: ChatSettings, out: TextIO) -> None:
    from prompt_toolkit import PromptSession  # which takes a paste of many lines as one message
    from prompt_toolkit.output import create_output

    keyboard: PromptSession[str] = PromptSession(
        [("bold", "> ")], output=create_output(always_prefer_tty=True)
    )
    keys = _KEYS + " /image FILE adds an image." * settings.vlm
    say(keys)
    while True:
        try:
            text = keyboard.prompt().strip()
            command, _, rest = text.partition(" ")
            if text in ("/exit", "/quit", "/bye"):
                return
            if text in ("/help", "/?"):
                say(keys)
            elif text == "/new":
                session.restart()
                say("This is a new conversation.")
            elif command == "/image":
                session.attach(_typed_path(rest))
                say("The image goes with your next message.")
            elif text:
                _ask(session, text, out)
                click.echo(file=out)
        except InputError as error:
            say(f"Error: {error}")
        except KeyboardInterrupt:
            say(_KEYS)
        except EOFError:
            return


def _ask(session: "ChatSession", message: str, out: TextIO) -> None:
    view = ColumnView(out) if len(session.sides) > 1 else StreamView(out)
    with contextlib.closing(view):
        view.finish(session.ask(message, view.show))


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the path of a file that is dragged onto it."""
    with contextlib.suppress(ValueError):
        [text] = shlex.split(text)
    if not text:
        raise InputError("Type the image's path after /image.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (never raises)


def _as_json(reply: ShownReply) -> dict[str, Any]:
    return {
        "reply": reply.text("answer"),
        "thinking": reply.text("thinking"),
        "cut_short": reply.cut_short,
    }

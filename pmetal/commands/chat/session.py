"""Sets a chat up, and runs the engine on the main thread while its sides reply."""

import asyncio
import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pmetal.commands.chat.side import Side
from pmetal.commands.engine import build_engine
from pmetal.commands.inference import load_for_inference
from pmetal.commands.loading import ModelFiles
from pmetal.commands.tools import check_tools, open_toolbox
from pmetal.config.commands import ChatSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.errors import InputError
from pmetal.models.messages import as_parts
from pmetal.models.policy import Policy
from pmetal.ops.noise import key_of
from pmetal.records import Message, Problem, Prompt
from pmetal.reporting.chat import ShownReply
from pmetal.threads import LoopThread

_BASE = "base"


@contextlib.contextmanager
def chatting(settings: ChatSettings) -> Iterator["ChatSession"]:
    with contextlib.ExitStack() as stack:
        model = ModelFiles.find(settings)
        images = list(map(_read_image, settings.image))
        toolbox = open_toolbox(settings, stack)
        sample = [Problem("?", origin="The chat")]
        check_tools(model, toolbox, toolbox.offer(sample) if toolbox else sample)
        names = [_BASE, "adapter"] if settings.compare else ["model"]
        policy, plan = load_for_inference(model, settings, len(names))
        # Each side has its own engine, so no KV passes between them.
        share = plan.rollout.prefix_cache_bytes // len(names)
        budget = replace(plan.rollout, prefix_cache_bytes=share)
        sides = {}
        for name in names:
            engine = build_engine(policy, model.chat, settings, budget, model.context_length)
            sides[name] = Side(model, settings, AsyncEngine(engine), toolbox)
        loop = toolbox.loop if toolbox else stack.enter_context(LoopThread("chat"))
        session = ChatSession(settings, policy, sides, loop, plan.num_seqs)
        session.images += images
        yield session


def _read_image(path: Path) -> bytes:
    """An image's bytes, which stay in the conversation even if its file changes."""
    if not os.path.isfile(path):  # noqa: PTH113  (never raises)
        raise InputError(f"There is no image at {path}. Check the path.")
    from pmetal.data.images import check_image  # which needs the vlm extra

    check_image(path)
    return path.read_bytes()


class ChatSession:
    """Gives each of the user's messages to every side. The sides share one copy of the weights."""

    def __init__(
        self,
        settings: ChatSettings,
        policy: Policy,
        sides: Mapping[str, Side],
        loop: LoopThread,
        at_once: int,
    ) -> None:
        """`at_once` is how many sides the memory plan has room for."""
        self.sides = sides
        self.images: list[bytes] = []  # they go with the next message
        self.was_interrupted = False
        self._settings, self._policy, self._loop, self._at_once = settings, policy, loop, at_once
        self._seeds = (key_of(settings.seed, "chat", number) for number in itertools.count())
        self._stop = asyncio.Event()

    def attach(self, path: Path) -> None:
        if not self._settings.vlm:
            raise InputError("Images need a vision model. Start the chat with --image or --vlm.")
        self.images.append(_read_image(path))

    def restart(self) -> None:
        self.images = []
        for side in self.sides.values():
            side.history = []

    def ask(self, text: str, show: Callable[[list[ShownReply]], object]) -> list[ShownReply]:
        """Returns the replies, and shows them as they grow. Ctrl-C ends them where they are."""
        images = [{"type": "image", "image": image} for image in self.images]
        content = [*images, *as_parts(text.strip())] if images else text.strip()
        message: Message = {"role": "user", "content": content}
        seed = next(self._seeds)  # one seed gives every side the same noise
        prepared = {}
        for side in self.sides.values():
            prepared[side] = self._loop.start(side.prepare(message, seed)).result()
            side.passages, side.cut_short = [], None
        self.images = []  # only now, so that they outlast a message that is refused

        self._stop.clear()
        replying = self._loop.start(self._reply(prepared, seed))
        replying.add_done_callback(self._wake)
        with self._catching_interrupts():
            while not replying.done():
                self._work()
                show(self._replies())
            self._work(wait=False)  # which takes in any cancellation, and so frees the KV
        replying.result()
        return self._replies()

    async def _reply(self, prepared: Mapping[Side, tuple[Problem, Prompt]], seed: int) -> None:
        replies = [asyncio.create_task(side.reply(*own, seed)) for side, own in prepared.items()]
        finished = asyncio.gather(*replies, return_exceptions=True)
        stopped = asyncio.create_task(self._stop.wait())
        either: list[asyncio.Future[Any]] = [finished, stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        for task in (*replies, stopped):
            task.cancel()
        for outcome in await finished:
            if isinstance(outcome, Exception):
                raise outcome

    def _work(self, wait: bool = True) -> None:
        """Runs one step of each side's engine. The base's runs with the adapter switched off."""
        engines = [side.engine.engine for side in self.sides.values()]
        for number, (name, side) in enumerate(self.sides.items()):
            if sum(engine.busy for engine in engines[:number]) < self._at_once:
                with self._policy.as_reference() if name == _BASE else contextlib.nullcontext():
                    side.engine.work(wait and not any(engine.busy for engine in engines))

    def _wake(self, _: object) -> None:
        for side in self.sides.values():
            side.engine.wake()

    def _replies(self) -> list[ShownReply]:
        return [ShownReply(name, s.passages, s.cut_short) for name, s in self.sides.items()]

    @contextlib.contextmanager
    def _catching_interrupts(self) -> Iterator[None]:
        """A KeyboardInterrupt in the middle of a step would leave the KV cache half written."""

        async def stop() -> None:
            self._stop.set()

        def interrupt(*_: object) -> None:
            self.was_interrupted = True
            self._loop.start(stop())

        self.was_interrupted = False
        usual = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

"""The trainer's side of a run's tools and environments, which live in worker processes."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import cloudpickle

from pmetal.config.sections import ToolCallSettings
from pmetal.errors import InputError
from pmetal.records import Problem
from pmetal.rewards.worker import CallError, WorkerLost
from pmetal.rollout.tools.definitions import Description, Function
from pmetal.rollout.tools.host import Invocation, Session, ToolResult
from pmetal.rollout.tools.workers import ToolWorker, ToolWorkers
from pmetal.threads import LoopThread

_LOAD_S = 600.0
_ROUTE = "environment"  # the column that chooses among several environments


@dataclass(eq=False)
class Environment:
    """One episode's instance of the user's class, in the worker that holds it."""

    worker: ToolWorker
    session: Session
    seconds: float = 0.0  # that its calls have taken, and would take to repeat


class Toolbox:
    """Creating it loads and describes the tools. Its coroutines run on `loop`."""

    def __init__(self, settings: ToolCallSettings, rewards: Sequence[Function] = ()) -> None:
        """`rewards` travel with the tools, so that they share the globals that they did here."""
        self.settings, self.rewards = settings, list(rewards)
        given = settings.environment
        factories = given if isinstance(given, dict) else {"": given}
        self.has_environments = given is not None
        for spec in settings.offered:
            _check_spec("--tools", spec, "FILE.py")
        for factory in factories.values():
            _check_spec("--environment", factory, "FILE.py:Class")
        try:
            setup = cloudpickle.dumps((settings.offered, factories, self.rewards))
        except Exception as error:
            raise InputError(
                f"The tools cannot be sent to their own process: {error}. Open files, locks and "
                "clients inside a function, or put the tools in a file and name that."
            ) from None
        self._numbers = itertools.count()
        self._empty_columns: dict[str, None] = {}
        self.loop = LoopThread("episodes")
        self.workers = ToolWorkers(setup, settings.tool_workers)
        self.loop.resources.callback(self.workers.close)
        try:
            self.descriptions: dict[str, Description] = self.ask_now("describe")
        except BaseException:
            self.loop.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.loop.close()

    def ask_now(self, *request: Any, subject: str = "Cannot load the tools:") -> Any:
        """Makes a request while the run's inputs are checked, so that a failure is the user's."""
        try:
            asking = self.workers.ask(self.workers.workers[0], request, _LOAD_S)
            return self.loop.start(asking).result()[0]
        except CallError as error:
            raise InputError(f"{subject} {error}") from None

    def offer(self, problems: Sequence[Problem]) -> tuple[Problem, ...]:
        """The rows with these tools in their prompts, in place of any that they had."""
        # As in a table, a column that only some rows have is None in the others.
        self._empty_columns |= {name: None for problem in problems for name in problem.columns}
        return tuple(replace(p, tools=self.description(p).schemas) for p in problems)

    def description(self, problem: Problem) -> Description:
        return self.descriptions[self._factory(problem)]

    def reserve(self, worker: ToolWorker, problem: Problem, seed: int) -> Environment:
        """Gives an episode a place in a worker. `reset` fills it, and `forget` gives it back."""
        factory, row = self._factory(problem), {**self._empty_columns, **problem.columns}
        if factory:
            del row[_ROUTE]
        worker.environments += 1
        return Environment(worker, Session(next(self._numbers), factory, row, seed))

    async def reset(self, environment: Environment) -> str:
        """Returns the text to add to the prompt."""
        observation = await self.ask(environment, ("reset", environment.session))
        environment.session = replace(environment.session, observation=observation)
        return observation

    async def try_reset(self, problem: Problem) -> str:
        environment = self.reserve(self.workers.least_loaded(), problem, seed=0)
        try:
            return await self.reset(environment)
        finally:
            await self.forget(environment)

    async def call(
        self, environment: Environment | None, call: Invocation, is_async: bool
    ) -> ToolResult:
        """A call that hangs or crashes gives an error as its result, as one that raises does."""
        request = ("call", environment and environment.session, call)
        try:
            result = await self.ask(environment, request, is_async)
        except WorkerLost as error:
            return ToolResult.of_error(f"The call failed: {error}.")
        if environment:
            history = (*environment.session.history, (call, result))
            environment.session = replace(environment.session, history=history)
        return result

    async def ask(
        self, environment: Environment | None, request: Any, is_async: bool = False
    ) -> Any:
        timeout = self.settings.tool_timeout
        if not environment:
            return (await self.workers.ask(None, request, timeout, is_async))[0]
        timeout += environment.seconds  # a new worker would repeat the earlier calls first
        result, seconds = await self.workers.ask(environment.worker, request, timeout, is_async)
        environment.seconds += seconds
        return result

    async def forget(self, environment: Environment) -> None:
        environment.worker.environments -= 1
        with contextlib.suppress(CallError):
            await self.ask(environment, ("forget", environment.session.number))

    def _factory(self, problem: Problem) -> str:
        if "" in self.descriptions:
            return ""
        if (
            not isinstance(name := problem.columns.get(_ROUTE), str)
            or name not in self.descriptions
        ):
            raise InputError(
                f"{problem.origin} has {name!r:.60} in its column {_ROUTE!r}. "
                f"Give it one of: {', '.join(self.descriptions)}."
            )
        return name


def _check_spec(flag: str, spec: object, form: str) -> None:
    if not isinstance(spec, str):
        return
    where = spec if form == "FILE.py" and spec.endswith(".py") else spec.rpartition(":")[0]
    if not where:
        raise InputError(f"{flag} {spec} does not say what to load. Write it as {form}.")
    if where == "__main__":  # config.toml records this for what was passed from Python
        raise InputError(f"{flag} {spec} was given in Python. Give it there again, or as {form}.")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"{flag} {spec}: there is no file {where}. Check the path.")

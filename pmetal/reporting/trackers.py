"""Sends metrics to Weights & Biases and TensorBoard. A tracker that fails does not end the run."""

import importlib.util
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from pmetal.config.sections import WatchSettings
from pmetal.errors import InputError
from pmetal.records import Metrics
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.logs import plain

log = logging.getLogger(__name__)


class Tracker(Protocol):
    def __init__(self, folder: Path, run: RunFacts) -> None: ...

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self, ok: bool) -> None: ...


class _Wandb:
    def __init__(self, folder: Path, run: RunFacts) -> None:
        import wandb

        # W&B cannot delete logged steps, so a resume starts a new W&B run in the same group.
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "pmetal"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            group=os.environ.get("WANDB_RUN_GROUP", folder.resolve().name),
            dir=os.environ.get("WANDB_DIR", folder),
            job_type=run.method,
            config=plain(run.config),
            reinit="create_new",  # a notebook's own run is left alone
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def close(self, ok: bool) -> None:
        self._run.finish(exit_code=0 if ok else 1)


class _TensorBoard:
    def __init__(self, folder: Path, run: RunFacts) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder / "tensorboard"), flush_secs=10)
        # Readers drop what an earlier attempt logged from this step on.
        first = run.resumed_step + 1 if run.resumed_step else 0
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=first, session_log=start))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)

    def close(self, ok: bool) -> None:
        self._writer.close()


_KINDS: dict[str, type[Tracker]] = {"wandb": _Wandb, "tensorboard": _TensorBoard}


def check_trackers(settings: WatchSettings) -> None:
    """Refuses a tracker whose extra is not installed."""
    for name in settings.report_to:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a folder of logs named wandb/ has no origin
            raise InputError(
                f"--report-to {name} needs the {name} package. Install pmetal's [{name}] extra, "
                f"or run: pip install {name}"
            )


class Trackers:
    """Holds the trackers that `--report-to` names. One that fails is dropped, with a warning."""

    def __init__(self, folder: Path, settings: WatchSettings, run: RunFacts) -> None:
        self._open: dict[str, Tracker] = {}
        for name in dict.fromkeys(settings.report_to):
            with self._dropping_on_error(name):
                self._open[name] = _KINDS[name](folder, run)

    def log(self, step: int, metrics: Metrics) -> None:
        values = {k: v for k, v in metrics.items() if k != "step" and isinstance(v, int | float)}
        for name, tracker in list(self._open.items()):
            with self._dropping_on_error(name):
                tracker.log(step, values)

    def close(self, ok: bool) -> None:
        for name in list(self._open):
            with self._dropping_on_error(name):
                self._open.pop(name).close(ok)

    @contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(f"{name} failed, and gets no more metrics; the run goes on: {error}")
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(ok=False)

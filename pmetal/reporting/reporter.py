"""The object through which the training loop reports its progress."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pmetal.config.sections import WatchSettings
from pmetal.objective.batch import Advantage
from pmetal.records import Metrics, ScoredGroup
from pmetal.reporting.display import open_display
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.health import Health
from pmetal.reporting.logs import (
    COMPLETIONS,
    JsonlLog,
    completion_lines,
    plain,
    prepare_logs,
)
from pmetal.reporting.trackers import Trackers

log = logging.getLogger(__name__)


class Reporter:
    """Passes each event to the logs, the display, the health checks and the trackers.

    Entering it truncates the logs after `run.resumed_step`.
    """

    def __init__(self, folder: Path, settings: WatchSettings, run: RunFacts) -> None:
        self._folder, self._settings, self._run = folder, settings, run
        self._health = Health(run.config, run.total_steps)
        self._ended_well = False

    def __enter__(self) -> Self:
        paths = prepare_logs(self._folder, self._settings, self._run.resumed_step)
        if self._settings.log_metrics:
            log.info(f"Metrics go to {paths[-1]}")
        with ExitStack() as stack:
            self._metrics = [stack.enter_context(closing(JsonlLog(path))) for path in paths]
            self._completions = stack.enter_context(closing(JsonlLog(self._folder / COMPLETIONS)))
            # The trackers open before the display, since W&B may ask for a login.
            self._trackers = Trackers(self._folder, self._settings, self._run)
            stack.callback(lambda: self._trackers.close(self._ended_well))
            self._display = stack.enter_context(closing(open_display(self._run)))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def start(self, fields: Mapping[str, Any]) -> None:
        run = self._run
        facts = {"method": run.method, "total_steps": run.total_steps}
        self._write("start", {**facts, "resumed_step": run.resumed_step, **fields})

    def step(
        self,
        metrics: Mapping[str, float | None],
        groups: Sequence[ScoredGroup] = (),
        advantages: Sequence[Sequence[Advantage | None]] = (),
    ) -> None:
        """Reports a step. `advantages` holds, for each group, one value per completion."""
        values: Metrics = plain(metrics)
        values["step"] = step = int(values["step"] or 0)
        # Completions are written first, so that they exist for every step in the metrics file.
        self._completions.write(completion_lines(step, groups, advantages))
        self._write("step", values)
        self._display.step(values)
        self._trackers.log(step, values)
        for warning in self._health.observe(values, groups):
            log.warning(warning)

    def eval(self, step: int, metrics: Mapping[str, float | None]) -> None:
        values: Metrics = plain(metrics)
        self._write("eval", {"step": step, **values})
        self._display.eval(step, values)
        self._trackers.log(step, values)

    def end(self, summary: Mapping[str, Any]) -> None:
        self._write("end", summary)
        self._ended_well = bool(summary.get("ok", True))

    def activity(self, text: str) -> None:
        """Tells the live display what the run is doing."""
        self._display.activity = text

    def sync(self) -> None:
        """Flushes the logs to disk, so that they are never behind a checkpoint."""
        for file in (*self._metrics, self._completions):
            file.sync()

    def _write(self, event: str, fields: Mapping[str, Any]) -> None:
        timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        for file in self._metrics:
            file.write([{"event": event, "timestamp": timestamp, **fields}])

"""Reads a run's metrics back. The run may be in progress, or may have been killed mid-line."""

import logging
import tomllib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pmetal.errors import InputError
from pmetal.masking import mask_secrets
from pmetal.reporting.health import Health
from pmetal.reporting.logs import COMPLETIONS, METRICS, Line, parse

# These phases do not overlap. `time/reward_s` is left out, since scoring can run during them.
PHASES = {
    "time/rollout_s": "sampling",
    "time/reward_wait_s": "waiting for rewards",
    "time/reference_s": "reference",
    "time/update_s": "updating",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Series:
    steps: np.ndarray
    values: np.ndarray

    def ends(self) -> tuple[float, float]:
        """Returns the means of the first and last tenths, since a single step is mostly noise."""
        count = min(max(len(self.values) // 10, 1), 50)
        return float(self.values[:count].mean()), float(self.values[-count:].mean())


@dataclass(frozen=True)
class RunHistory:
    name: str
    path: Path  # as the user gave it
    facts: Mapping[str, Any]  # the settings, and the fields of the start and end lines
    status: str
    steps: int
    series: Mapping[str, Series]
    warnings: tuple[tuple[int, str], ...]  # with the step at which each arose
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def completions(self) -> Path:
        return self.path / COMPLETIONS

    @property
    def main_metric(self) -> str:
        """The metric that shows whether the run is learning."""
        return "loss" if "reward" not in self.series and "loss" in self.series else "reward"

    @property
    def verdict(self) -> str | None:
        """The run's own sentence on whether the model improved. A run has it once it has ended."""
        details = self.facts.get("verdict_details")
        text = details.get("text") if isinstance(details, dict) else None
        return text[:500] if isinstance(text, str) and self.status != "unfinished" else None

    @property
    def progress(self) -> str:
        total = self.facts.get("total_steps")
        planned = f" of {total:,}" if isinstance(total, int) and total != self.steps else ""
        return f"{self.steps:,}{planned} step{'s' * (bool(planned) or self.steps != 1)}"

    def description(self, shorten: Callable[[str], str] = str) -> str:
        """Names the method, the model and the dataset, each passed through `shorten`."""
        known = (self.facts.get(key) for key in ("method", "model", "dataset"))
        return " · ".join(
            shorten(mask_secrets(fact))[:200] for fact in known if isinstance(fact, str)
        )

    def seconds(self) -> dict[str, float]:
        """Returns the total seconds spent in each phase of the steps."""
        total = {k: float(s.values.sum()) for k, s in self.series.items() if k.startswith("time/")}
        spent = {label: total.get(key, 0.0) for key, label in PHASES.items()}
        spent["other"] = total.get("time/step_s", 0.0) - sum(spent.values())
        return {label: seconds for label, seconds in spent.items() if seconds > 0}

    def summary(self) -> dict[str, Any]:
        """Returns the run's entry in the output of `pmetal report --json`."""
        return {
            "name": self.name,
            "path": str(self.path),
            **{key: str(v) if (v := self.facts.get(key)) else None for key in ("method", "model")},
            "status": self.status,
            "steps": self.steps,
            "verdict": str(self.facts.get("verdict")) if self.verdict else None,
            "seconds": self.seconds(),
            "warnings": [{"step": step, "message": text} for step, text in self.warnings],
            "metrics": {
                key: {
                    "first": float(series.values[0]),
                    "last": float(series.values[-1]),
                    "mean": float(series.values.mean()),
                    "min": float(series.values.min()),
                    "max": float(series.values.max()),
                }
                for key, series in self.series.items()
            },
        }


def read_runs(paths: Sequence[Path]) -> list[RunHistory]:
    """Reads run folders or metrics files. Runs that share a name are named by their paths."""
    runs = [_read_run(path) for path in dict.fromkeys(paths)]
    names = [run.name for run in runs]
    return [replace(r, name=str(r.path)) if names.count(r.name) > 1 else r for r in runs]


def differing_settings(runs: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Returns each run's value, as text, of every setting in which the runs differ."""
    known = [run.settings for run in runs if run.settings]
    names = dict.fromkeys(name for settings in known for name in settings)
    return {
        name: [mask_secrets(str(run.settings.get(name, "-")))[:200] for run in runs]
        for name in names
        if any(settings.get(name) != known[0].get(name) for settings in known)
    }


def _read_run(path: Path) -> RunHistory:
    settings = _settings(path)
    facts, health, warnings = dict(settings), Health(settings), []
    points: dict[str, dict[int, float]] = defaultdict(dict)  # a step logged twice counts once
    status, steps = "unfinished", 0
    for line in _lines(path):
        event, step = line["event"], line.get("step")
        if event in ("start", "end"):
            facts |= line
            if type(line.get("total_steps")) is int:
                health.total_steps = line["total_steps"]
            ending = "finished" if line.get("ok", True) else "stopped"
            status = ending if event == "end" else "unfinished"
        elif event in ("step", "eval") and type(step) is int and 0 <= step < 2**53:
            # The bound excludes NaN and keeps sums finite.
            values = {k: v for k, v in line.items() if type(v) in (int, float) and abs(v) < 1e100}
            del values["step"]
            for key, value in values.items():
                points[key][step] = value
            if event == "step":
                steps = max(steps, step)
                warnings += [(step, text) for text in health.observe(values)]
    series = {}
    for key, by_step in points.items():
        order = sorted(by_step)
        series[key] = Series(np.array(order), np.array([by_step[s] for s in order], float))
    name = path.resolve().name
    return RunHistory(name, path, facts, status, steps, series, tuple(warnings), settings)


def _lines(path: Path) -> list[Line]:
    file = path
    try:
        file = path / METRICS if path.is_dir() else path
        with file.open("rb") as raw_lines:
            parsed = [(parse(raw) or {}, raw.endswith(b"\n")) for raw in raw_lines if raw.strip()]
    except OSError as error:
        inside = sorted(file.parent.glob(f"*/{METRICS}")) if file != path else []
        advice = f"Did you mean {inside[-1].parent}?" if inside else "Give a run's folder."
        raise InputError(f"Cannot read {file}: {error.strerror}. {advice}") from None
    lines = [line for line, _ in parsed if "event" in line]
    damaged = sum("event" not in line and is_whole for line, is_whole in parsed)
    if damaged and not lines:
        raise InputError(f"{file} is not a run's metrics. Give a run's folder, or its {METRICS}.")
    if damaged:
        log.warning(f"Skipped {damaged} damaged line{'s' * (damaged > 1)} of {file}.")
    return lines


def _settings(folder: Path) -> dict[str, Any]:
    try:
        return tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))
    except (OSError, ValueError):  # the settings only make the warnings more specific
        return {}

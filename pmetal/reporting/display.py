"""Shows a run's progress on stderr: a live panel in a terminal, and a line per step elsewhere."""

import sys
import time
from statistics import mean
from typing import TextIO, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pmetal.records import Metrics
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.pace import Pace
from pmetal.reporting.stream import SafeStream
from pmetal.reporting.text import duration, figure, inert, sparkline

# Each entry is a metric, its label and its format. Those that a step has are shown in this order.
_DETAILS = [
    ("completions/mean_length", "length", "{:.0f}"),
    ("completions/clipped_ratio", "truncated", "{:.0%}"),
    ("tools/call_frequency", "calls", "{:.1f}"),
    ("kl", "kl", "{:.2g}"),
    ("entropy", "entropy", "{:.2f}"),
    ("grad_norm", "grad", "{:.3g}"),
]
_COSTS = [
    ("rollout/tokens_per_s", "", "{:,.0f} tok/s"),
    ("train/tokens_per_s", "", "{:,.0f} tok/s"),
    ("time/step_s", "", "{:.1f} s/step"),
    ("memory/peak_gb", "", "{:.1f} GB"),
]
_EVALUATION = [
    ("eval/accuracy", "accuracy", "{:.3f}"),
    ("eval/reward", "reward", "{:.3f}"),
    ("eval/mean_length", "length", "{:.0f}"),
    ("eval/clipped_ratio", "truncated", "{:.0%}"),
]


class PlainDisplay:
    """Prints one line for each step."""

    def __init__(self, run: RunFacts) -> None:
        self.activity = "starting"
        self._run = run
        self._main_metric = "loss" if run.method == "sft" else "reward"
        self._stream = SafeStream(sys.stderr)
        self._step = run.resumed_step
        self._pace = Pace(run)

    def step(self, metrics: Metrics) -> None:
        self._advance(metrics)
        parts = [
            f"step {self._step}/{self._run.total_steps}",
            f"{self._main_metric} {figure(metrics.get(self._main_metric))}",
            *_terms(metrics),
            *_described(metrics, _DETAILS + _COSTS),
            self._time_left(),
        ]
        self._say("  ".join(parts).rstrip())

    def eval(self, step: int, metrics: Metrics) -> None:
        self._pace.evaluated(step)
        self._say("  ".join([f"eval at step {step}", *_described(metrics, _EVALUATION)]))

    def close(self) -> None:
        self._stream.flush()

    def _advance(self, metrics: Metrics) -> None:
        self._step = int(metrics.get("step") or self._step + 1)
        self._pace.stepped(self._step)

    def _time_left(self) -> str:
        seconds = self._pace.seconds_left()
        return "" if seconds is None else f"{duration(seconds)} left"

    def _say(self, line: str) -> None:
        self._stream.write(inert(line) + "\n")
        self._stream.flush()


class LiveDisplay(PlainDisplay):
    """Keeps a panel up to date below whatever else is printed."""

    def __init__(self, run: RunFacts) -> None:
        super().__init__(run)
        self._started = time.monotonic()
        self._trend: list[float] = []
        self._latest: Metrics = {}
        self._evaluation = ""
        self._live = Live(
            console=_console(self._stream),
            get_renderable=self._panel,
            refresh_per_second=1,  # each refresh takes the GIL from the decoding loop
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        )
        self._live.start(refresh=True)

    def step(self, metrics: Metrics) -> None:
        self._advance(metrics)
        self._latest = metrics
        if (value := metrics.get(self._main_metric)) is not None:
            self._trend.append(value)

    def eval(self, step: int, metrics: Metrics) -> None:
        super().eval(step, metrics)
        self._evaluation = "   ".join([*_described(metrics, _EVALUATION), f"at step {step}"])

    def close(self) -> None:
        self.activity = ""
        self._live.stop()

    def _say(self, line: str) -> None:
        self._live.console.print(inert(line))

    def _panel(self) -> RenderableType:
        metrics, total = self._latest, self._run.total_steps
        progress = Table.grid(padding=(0, 2), expand=True)
        progress.add_column(no_wrap=True)
        progress.add_column(ratio=1)
        progress.add_column(no_wrap=True)
        clock = [duration(time.monotonic() - self._started), self._time_left()]
        progress.add_row(
            f"step {self._step}/{total}",
            ProgressBar(total, self._step, complete_style="cyan", finished_style="green"),
            ", ".join(filter(None, clock)),
        )
        rows = Table.grid(padding=(0, 2))
        rows.add_column(style="dim", no_wrap=True)
        if trend := self._trend[:]:
            third = max(1, min(20, len(trend) // 3))
            rows.add_row(
                self._main_metric,
                Text.assemble(
                    (figure(metrics.get(self._main_metric)), "bold"),
                    (f"  {sparkline(trend, 32)}  ", "cyan"),
                    (f"{figure(mean(trend[:third]))} → {figure(mean(trend[-third:]))}", "dim"),
                ),
            )
        for label, text in [
            ("parts", "   ".join(_terms(metrics))),
            ("eval", self._evaluation),
            ("step", "   ".join(_described(metrics, _DETAILS))),
            ("cost", "   ".join(_described(metrics, _COSTS))),
        ]:
            if text:
                rows.add_row(label, inert(text))
        title = f"{self._run.method}  {self._run.config.get('model', '')}".strip()
        return Panel(
            Group(progress, rows),
            title=Text(inert(title), "bold not dim"),
            title_align="left",
            subtitle=Text(inert(self.activity), "not dim") if self.activity else None,
            subtitle_align="left",
            border_style="dim",
            width=100,
        )


def open_display(run: RunFacts) -> PlainDisplay:
    stream = SafeStream(sys.stderr)
    is_live = stream.isatty() and _console(stream).is_interactive
    return LiveDisplay(run) if is_live else PlainDisplay(run)


def _console(stream: SafeStream) -> Console:
    file = cast(TextIO, stream)
    return Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False)


def _described(metrics: Metrics, table: list[tuple[str, str, str]]) -> list[str]:
    known = [(label, form, metrics.get(key)) for key, label, form in table]
    return [f"{label} {form.format(v)}".strip() for label, form, v in known if v is not None]


def _terms(metrics: Metrics) -> list[str]:
    """Formats the mean of each reward, unless there is only one reward."""
    terms = [
        f"{key.removeprefix('rewards/').removesuffix('/mean')} {figure(value)}"
        for key, value in metrics.items()
        if key.startswith("rewards/") and key.endswith("/mean")
    ]
    return terms if len(terms) > 1 else []

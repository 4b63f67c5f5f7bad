"""Writes the report as one HTML page, which needs no network and has a bounded size.

People share these pages, so files and folders appear by name, without their paths.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from pmetal import __version__
from pmetal.errors import InputError
from pmetal.files import write_atomically
from pmetal.reporting.curves import Chart, charts_for, downsample
from pmetal.reporting.history import RunHistory, differing_settings
from pmetal.reporting.samples import SampledGroup, groups_at
from pmetal.reporting.text import duration, figure

MAX_POINTS = 150  # on a curve
MAX_STEPS = 200  # of each run whose groups the page holds
MAX_CHARACTERS = 8000  # of one prompt or completion
SAMPLE_BYTES = 4_000_000  # of all runs' groups together
# The folders of an absolute path, whose names may hold a few spaces. A web URL does not match.
_FOLDERS = re.compile(
    r"""(?:(?<![\w/.)\]<*])|(?<=://)|(?<=\\n))~?/"""
    r"""(?:(?:[^\s/"]+|[^\s/".:,]+(?: [^\s/"]+){1,4})/)+"""
)


def write_page(path: Path, runs: Sequence[RunHistory], step: int | None = None) -> None:
    """Writes the page. If `step` is given, the page includes its groups and opens on them."""
    try:
        if path.exists() and not (path.is_file() and _is_replaceable(path)):
            raise InputError(f"--html {path} exists, and is not a page. Name another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        # A run's name may hold a lone surrogate.
        write_atomically(path, _render(runs, step).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check --html.") from None


def _is_replaceable(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm"):
        return True
    with path.open("rb") as file:
        return file.read(15) in (b"", b"<!doctype html>")


def _render(runs: Sequence[RunHistory], step: int | None) -> str:
    runs = _with_short_names(runs)
    sections = charts_for(runs)
    data: dict[str, Any] = {
        "step": step,
        "charts": [_chart(chart, runs) for charts in sections.values() for chart in charts],
        "runs": [
            {
                "name": run.name,
                "steps": run.steps,
                "seconds": run.seconds(),
                "groups": _groups(run, step, SAMPLE_BYTES // len(runs)),
            }
            for run in runs
        ],
    }
    assets = files(__package__) / "assets"
    template = jinja2.Template((assets / "page.html").read_text("utf-8"), autoescape=True)
    return template.render(
        runs=[(run, run.description(_name_only), list(_headlines(run))) for run in runs],
        differences={
            name: [_without_folders(_name_only(value)) for value in values]
            for name, values in differing_settings(runs).items()
        },
        sections=sections,
        has_groups=any(run["groups"] for run in data["runs"]),
        has_times=any(run.seconds() for run in runs),
        is_downsampled=any(run.steps > MAX_POINTS for run in runs),
        version=__version__,
        data=_script_json(data),
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[
            get_plotlyjs(),
            *((assets / n).read_text("utf-8") for n in ("charts.js", "groups.js")),
        ],
    )


def _with_short_names(runs: Sequence[RunHistory]) -> list[RunHistory]:
    """Numbers the runs that are named by absolute paths because their folders share a name."""
    return [
        run
        if run.name == _name_only(run.name)
        else replace(run, name=f"{Path(run.name).name} ({n})")
        for n, run in enumerate(runs, 1)
    ]


def _name_only(fact: str) -> str:
    """Reduces a local path to its last part. A Hub id is returned as it is."""
    return Path(fact).name if fact.startswith(("/", "~/", "../")) else _without_folders(fact)


def _without_folders(text: str) -> str:
    """Reduces each absolute path in a message to its last part."""
    return _FOLDERS.sub("", text)


def _script_json(value: Any) -> str:
    """Encodes JSON with every < escaped, so that no text can close the script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _headlines(run: RunHistory) -> Iterator[tuple[str, str, str]]:
    """Yields the run's headline figures, each as a label, a value and a remark."""
    if series := run.series.get(run.main_metric):
        first, last = series.ends()
        yield run.main_metric.capitalize(), figure(last), f"from {figure(first)}"
    if series := run.series.get("eval/accuracy"):
        yield "Held-out accuracy", f"{series.values[-1]:.1%}", f"from {series.values[0]:.1%}"
    elif series := run.series.get("eval/reward"):
        yield "Held-out reward", figure(series.values[-1]), f"from {figure(series.values[0])}"
    if series := run.series.get("completions/mean_length"):
        first, last = series.ends()
        yield "Length", f"{last:,.0f}", f"from {first:,.0f} tokens"
    if series := run.series.get("time/step_s"):
        yield "Time", duration(series.values.sum()), f"{series.values.mean():,.1f} s per step"
    if series := run.series.get("memory/peak_gb"):
        yield "Memory", f"{series.values.max():.1f} GB", "at the peak"


def _chart(chart: Chart, runs: Sequence[RunHistory]) -> dict[str, Any]:
    curves = []
    for index, run in enumerate(runs):
        if series := run.series.get(chart.key):
            curve = asdict(downsample(series, MAX_POINTS))
            is_downsampled = len(series.values) > MAX_POINTS
            curves.append({"run": index, "band": is_downsampled, **curve})
    return {"key": chart.key, "share": chart.is_share, "curves": curves}


def _groups(run: RunHistory, wanted: int | None, room: int) -> list[dict[str, Any]]:
    kept: list[dict[str, Any]] = []
    for step in _steps_by_interest(run, wanted)[:MAX_STEPS]:
        for group in map(_group, groups_at(run, step, MAX_CHARACTERS, _without_folders)):
            room -= len(_script_json(group))
            if room < 0:
                return kept
            kept.append(group)
    return kept


def _group(group: SampledGroup) -> dict[str, Any]:
    samples = [{**vars(sample), "reasons": sample.reasons(group.gold)} for sample in group.samples]
    return {**vars(group), "samples": samples, "spread": group.has_spread}


def _steps_by_interest(run: RunHistory, wanted: int | None) -> list[int]:
    """Orders the steps so that the page covers the whole run however few of them fit.

    The first, last and extreme steps come first, then the run's halves, quarters and so on.
    """
    steps = [wanted or run.steps, run.steps, 1]
    if reward := run.series.get("reward"):
        steps += reward.steps[[reward.values.argmin(), reward.values.argmax()]].tolist()
    if norm := run.series.get("grad_norm"):
        steps.append(int(norm.steps[norm.values.argmax()]))
    for parts in (2**level for level in range(1, MAX_STEPS.bit_length() + 1)):
        steps += [run.steps * part // parts for part in range(1, parts, 2)]
    return [step for step in dict.fromkeys(steps) if step]

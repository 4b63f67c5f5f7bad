"""`pmetal report`: shows runs' curves and completions, in the terminal or as an HTML page."""

import logging
from dataclasses import asdict
from pathlib import Path

import click

from pmetal.cli.options import print_json
from pmetal.errors import InputError

log = logging.getLogger(__name__)
_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=_PATH)
@click.option("--html", metavar="FILE", type=_PATH, help="Write a self-contained HTML page.")
@click.option("--step", metavar="N", type=click.IntRange(min=1), help="Show this step's groups.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def report(paths: tuple[Path, ...], html: Path | None, step: int | None, as_json: bool) -> None:
    """Show the curves and samples of runs, whether finished, in progress or killed.

    RUN is a run's folder, or a metrics file. Several runs are drawn on the same charts.
    """
    from pmetal.reporting.history import differing_settings, read_runs
    from pmetal.reporting.page import write_page
    from pmetal.reporting.samples import groups_at
    from pmetal.reporting.terminal import print_report

    runs = read_runs(paths)
    if step and step > (last := max(run.steps for run in runs)):
        raise InputError(f"There is no step {step}: the last is {last}. Lower --step.")
    if html:
        write_page(html, runs, step)
    if as_json:
        summaries = [run.summary() for run in runs]
        if step:
            for run, summary in zip(runs, summaries, strict=True):
                summary["groups"] = [asdict(group) for group in groups_at(run, step)]
        differences = differing_settings(runs)
        print_json(
            {"runs": summaries, "differing_settings": differences, "html": html and str(html)}
        )
    elif html:
        log.info(f"Wrote {html}")
    else:
        print_report(runs, step)

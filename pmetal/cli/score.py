"""`pmetal score`: prints the rewards of saved completions, as a table or as JSON."""

from typing import TYPE_CHECKING

from pmetal.cli.options import print_json, settings_command
from pmetal.config.commands import ScoreSettings
from pmetal.records import mean

if TYPE_CHECKING:
    from pmetal.commands.score import ScoredRow

_SHOWN = 40


@settings_command(ScoreSettings)
def score(settings: ScoreSettings, as_json: bool) -> None:
    """Run the rewards on saved completions, without loading a model to sample from.

    Each row needs a `completion` column, and may have a `truncated` column. The completions.jsonl
    of a run is such a file.
    """
    from pmetal.commands.score import score_saved

    rows = score_saved(settings)
    if not as_json:
        return _print_table(rows)
    listed = [
        {"reward": row.score.total, "rewards": dict(row.score.terms)}
        | ({"failures": dict(row.score.failures)} if row.score.failures else {})
        for row in rows
    ]
    print_json({"reward_mean": mean(row.score.total for row in rows), "rows": listed})


def _print_table(rows: "list[ScoredRow]") -> None:
    from rich.console import Console
    from rich.table import Table

    from pmetal.reporting.text import figure, inert

    names = list(rows[0].score.terms) if rows else []
    table = Table(box=None, show_footer=True)
    table.add_column("row", f"mean of {len(rows)}")
    table.add_column("reward", figure(mean(row.score.total for row in rows)), justify="right")
    for name in names:
        average = mean(row.score.terms[name] for row in rows)
        table.add_column(inert(name), figure(average), justify="right")
    graded = "accuracy" in names
    for title in ("extracted", "gold") if graded else ():
        table.add_column(title, max_width=24, no_wrap=True)
    for row in rows[:_SHOWN]:
        terms = ["failed" if n in row.score.failures else figure(row.score.terms[n]) for n in names]
        answers = [row.score.extracted or "-", row.gold or "-"] if graded else []
        place = " ".join(row.origin.split()[-2:])  # "line 12", without the file's name
        cells = [place, figure(row.score.total), *terms, *answers]
        table.add_row(*(inert(" ".join(cell.split())) for cell in cells))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    if len(rows) > _SHOWN:
        console.print(f"The first {_SHOWN} rows are shown; --json gives all.")

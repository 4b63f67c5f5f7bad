import math

from benchmarks.learning.rows import ROWS
from benchmarks.learning.runs import RESULTS, read_results
from benchmarks.learning.table import table, tokens_to
from benchmarks.trainers.job import ROOT


def test_tokens_are_counted_to_the_first_crossing_of_the_target():
    curve = [[0, 0.1], [100, 0.25], [300, 0.75], [400, 0.25], [500, 0.8]]
    assert tokens_to(0.5, curve) == 200
    assert tokens_to(0.9, curve) == math.inf


def test_the_docs_show_every_recorded_result():
    results = read_results(RESULTS)
    assert set(results) <= {run for row in ROWS for run in row}
    assert f"\n{table(ROWS, results)}\n\n" in (ROOT / "docs/performance.md").read_text()

"""Runs commands in this process, and reads what they leave."""

import json

from click.testing import CliRunner

from pmetal.cli.main import main

SUMS = [{"problem": f"{a}+{b}", "solution": str(a + b)} for a in range(1, 5) for b in (1, 4)]


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def result_of(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def events(run, kind):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == kind]

import re

from click.testing import CliRunner

from benchmarks.vision import main
from tests.models.vision.conftest import uncompiled  # noqa: F401  (an autouse fixture)
from tests.tiny_vision import checkpoint


def test_the_baseline_samples_the_same_completions_with_eight_vision_passes():
    result = CliRunner().invoke(main, ["--model", str(checkpoint("idefics3")), "--tokens", "3"])
    assert result.exit_code == 0, result.exception
    baseline, ours = re.findall(r"\| (\d+) \| (\d+) \|", result.stdout)
    assert (baseline[0], ours[0]) == ("8", "1")
    assert int(baseline[1]) > 6 * int(ours[1])
    assert "8 of 8 completions are the same" in result.stdout

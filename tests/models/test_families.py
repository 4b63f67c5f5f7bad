import json
from pathlib import Path

import numpy as np
import pytest

from pmetal.models.files import read_config
from tests.export.trained_runs import JOINED_EXPERTS
from tests.marks import slow
from tests.models import family_cases

RECORDED = json.loads((Path(__file__).parents[1] / "oracles/families.json").read_text())


@pytest.mark.usefixtures("on_cpu")  # from the M5 on, a GPU rounds float32 products
@pytest.mark.parametrize("case", [*family_cases.QUICK_CASES, *slow(family_cases.SLOW_CASES)])
def test_log_probs_and_gradients_are_those_of_transformers(case):
    config = read_config(family_cases.checkpoint(case))
    ours = family_cases.results(family_cases.adapted_policy(case), config)
    theirs = RECORDED[case]
    if "bfloat16" not in case:
        for key in ours:
            np.testing.assert_allclose(ours[key], theirs[key], atol=1e-4, err_msg=key)
        return
    # Against transformers' own error in bfloat16. Rounding can send a token to another expert.
    times = 10 if case.split("-")[0] in JOINED_EXPERTS else 5
    for key in ("logprobs", "slopes"):
        assert (
            np.sqrt(np.mean((ours[key] - theirs[key]) ** 2)) < times * theirs["bfloat16_rms"][key]
        )

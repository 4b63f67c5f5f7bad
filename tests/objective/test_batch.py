from dataclasses import replace

import pytest

from pmetal.objective.batch import minibatches
from pmetal.objective.presets import PRESETS, Algorithm
from tests.objective.steps import of_lengths


@pytest.mark.parametrize(
    ("normaliser", "divisors"),
    [("sequence", [3 * 1, 3 * 2, 3 * 5]), ("token", [8] * 3), ("constant", [3 * 10] * 3)],
)
def test_each_normaliser(normaliser, divisors):
    algorithm = Algorithm(normaliser=normaliser)
    (batch,) = minibatches([of_lengths(1, 2, 5)], [[1, 0, -1]], algorithm, max_length=10)
    assert [1 / sample.weight for sample in batch] == pytest.approx(divisors)


@pytest.mark.parametrize("updates", [1, 2, 3, 4, 6, 50])
def test_minibatches_hold_every_completion_once_and_in_order(updates):
    groups = [of_lengths(1, 2, 3), of_lengths(4, 5, 6)]
    batches = minibatches(groups, [[1, 0, -1]] * 2, Algorithm(updates_per_step=updates), 10)
    sizes = [len(batch) for batch in batches]
    assert [s.completion.length for batch in batches for s in batch] == [1, 2, 3, 4, 5, 6]
    assert len(batches) == min(updates, 6)
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("preset", ["dapo", "gspo", "cispo"])
def test_presets_that_depend_on_clipping_make_several_updates(preset):
    assert len(minibatches([of_lengths(*[2] * 8)], [[1, -1] * 4], PRESETS[preset], 10)) == 4


def test_an_unscored_completion_is_in_the_normaliser_and_in_no_batch():
    (batch,) = minibatches([of_lengths(1, 2, 5)], [[1, None, -1]], Algorithm(normaliser="token"), 9)
    assert [(sample.completion.length, sample.weight) for sample in batch] == [
        (1, 1 / 8),
        (5, 1 / 8),
    ]


@pytest.mark.parametrize("preset", PRESETS)
def test_masking_everything_leaves_nothing_to_divide(preset):
    algorithm = replace(PRESETS[preset], mask_truncated=True)
    assert not any(minibatches([of_lengths(4, 4, limit=4)], [[1, -1]], algorithm, 4))

import asyncio
import time
import uuid

import pytest

from pmetal.reporting.health import Health
from tests.rewards.groups import group, scorer_of


def counting(folder, wanted, is_async):
    """A reward that waits for `wanted` calls to have begun, and returns how many are running."""

    def steps():
        (mark := folder / f"running-{uuid.uuid4()}").touch()
        while len(list(folder.iterdir())) < wanted:
            yield
        yield from range(5)
        running = len(list(folder.glob("running-*")))
        yield from range(5)
        mark.rename(folder / f"done-{uuid.uuid4()}")
        yield [running]

    def plain(completions):
        return [time.sleep(0.01) or step for step in steps()][-1]

    async def awaited(completions):
        return [await asyncio.sleep(0.01, step) for step in steps()][-1]

    return awaited if is_async else plain


@pytest.mark.parametrize(
    ("is_async", "concurrency", "most"),
    [(False, None, 1), (False, 2, 2), (True, None, 4), (True, 2, 2)],
)
def test_so_many_calls_run_at_once(tmp_path, is_async, concurrency, most):
    reward = counting(tmp_path, most, is_async)
    with scorer_of(reward, reward_concurrency=concurrency, reward_timeout=20) as scorer:
        futures = [scorer.submit(group("a"), 1, 1) for _ in range(4)]
        assert max(future.result().scores[0].total for future in futures) == most


@pytest.mark.parametrize(("waited", "step", "count"), [(16, 17, 1), (8, 17, 0), (0.2, 0.3, 0)])
def test_slow_scoring_is_pointed_out_once(waited, step, count):
    health, metrics = Health({}), {"time/reward_wait_s": waited, "time/step_s": step}
    warnings = [text for _ in range(5) for text in health.observe(metrics)]
    assert len(warnings) == count
    assert all("--reward-concurrency" in text and "--async-rewards" in text for text in warnings)

"""Seconds for 32 calls of a judge that takes 0.5 s and allows 8 at once, at each concurrency."""

import time

from tests.rewards.groups import group, scorer_of
from tests.rewards.judge_server import judging

GROUPS = [group(*(f"reply {n}.{m}" for m in range(8))) for n in range(4)]


def main() -> None:
    print("| --reward-concurrency | Seconds | Against 1 | Refused, then retried | Lost |")
    print("|--:|--:|--:|--:|--:|")
    times = {}
    for concurrency in (1, 8, 32):
        with (
            judging(latency=0.5, allowed=8) as server,
            scorer_of("judge", judge_url=server.url, reward_concurrency=concurrency) as scorer,
        ):
            scorer.check([GROUPS[0].problem])
            began = time.perf_counter()
            futures = [scorer.submit(each, 1, 1) for each in GROUPS]
            lost = sum(s.total is None for future in futures for s in future.result().scores)
            times[concurrency] = seconds = time.perf_counter() - began
        print(
            f"| {concurrency} | {seconds:.2f} | {times[1] / seconds:.1f}x "
            f"| {len(server.refused)} | {lost} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Checks that a trainer did the work that it was given, and sets the trainers side by side."""

from dataclasses import dataclass
from statistics import fmean, median

from benchmarks.trainers.job import Job, Report
from benchmarks.trainers.weights import Weights


@dataclass(frozen=True)
class Result:
    """One trainer on one workload, over all steps and repeats."""

    trainer: str
    seconds: list[float]
    tokens: list[int]
    resident_gb: float
    above_weights_gb: float
    allocator_gb: float | None
    gflops: float
    products_s: float  # a step's matrix products alone, at this trainer's tokens and GFLOP/s


def check(job: Job, weights: Weights, report: Report) -> None:
    steps = report.steps
    faults = {
        f"took {len(steps)} steps": len(steps) != job.steps,
        f"trained {report.trainable} parameters": report.trainable != weights.lora,
        f"ran in {report.dtype}": report.dtype != "float32",
        "had another number of completions": any(step.completions != job.rows for step in steps),
        "went past the token limit": any(s.tokens > job.rows * job.max_tokens for s in steps),
        # After an update, only a policy that is compared with itself has no KL at all.
        "skipped the reference": job.beta > 0 and not all(step.kl for step in steps[1:]),
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise RuntimeError(f"not the same work: it {', and '.join(found)}")


def combine(
    trainer: str,
    runs: list[tuple[Report, float]],
    weights: Weights,
    prompt_tokens: float,
    reference: bool,
) -> Result:
    steps = [step for report, _ in runs for step in report.steps]
    tokens = [step.tokens for step in steps]
    resident = median(peak for _, peak in runs)
    allocator = [report.allocator_gb for report, _ in runs if report.allocator_gb is not None]
    gflops = max(report.gflops for report, _ in runs)
    return Result(
        trainer,
        [step.seconds for step in steps],
        tokens,
        resident,
        resident - weights.gb,
        median(allocator) if allocator else None,
        gflops,
        weights.step_flops(prompt_tokens, fmean(tokens), reference) / gflops / 1e9,
    )


def table(results: list[Result]) -> str:
    ours = next((median(r.seconds) for r in results if r.trainer == "pmetal"), None)
    rows = [
        {
            "Trainer": r.trainer,
            "Seconds a step": f"{median(r.seconds):.1f}",
            "Range": f"{min(r.seconds):.1f}-{max(r.seconds):.1f}",
            "x pmetal's": f"{median(r.seconds) / ours:.2f}" if ours else "",
            "x products alone": f"{median(r.seconds) / r.products_s:.2f}",
            "Tokens a step": f"{fmean(r.tokens):.0f}",
            "Peak resident GB": f"{r.resident_gb:.2f}",
            "Above the weights": f"{r.above_weights_gb:.2f}",
            "MLX's peak GB": "" if r.allocator_gb is None else f"{r.allocator_gb:.2f}",
            "GFLOP/s": f"{r.gflops:.0f}",
        }
        for r in results
    ]
    header = list(rows[0])
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

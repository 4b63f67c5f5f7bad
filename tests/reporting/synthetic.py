"""Generates the steps of a synthetic run that learns addition."""

import math
import random
from statistics import fmean, stdev

from pmetal.config.sections import WatchSettings
from pmetal.records import Completion, Draw, Group, Problem, Prompt, Score, ScoredGroup, Turn
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.reporter import Reporter


def scored_group(texts, rewards, number=0, prompt="What is 2 + 2?", gold="4"):
    turns = (Turn((1,), (2, 3), (-0.5, -0.5)),)
    group = Group(
        Problem(prompt, gold),
        Prompt((1,), prompt),
        tuple(Completion(turns, text) for text in texts),
        Draw(number, 0),
    )
    return ScoredGroup(group, tuple(Score(reward, {"accuracy": reward}) for reward in rewards))


def learning_step(step, steps, rng, pace=5.0):
    """Returns the arguments of `Reporter.step`, with 4 groups of 8 completions."""
    skill = 0.9 - 0.8 * math.exp(-pace * step / steps)
    groups = [_attempts(4 * (step - 1) + index, skill, rng) for index in range(4)]
    totals = [[score.total for score in scored.scores] for scored in groups]
    advantages = [[(t - fmean(row)) / (stdev(row) + 1e-4) for t in row] for row in totals]
    scores = [score for scored in groups for score in scored.scores]

    def about(value):
        return value * rng.lognormvariate(0, 0.1)

    times = {"rollout": about(6.0), "reward_wait": about(0.3), "update": about(3.5)}
    metrics = {
        "step": step,
        "learning_rate": 1e-5,
        "loss": rng.gauss(0, 0.01),
        "grad_norm": about(0.4),
        "kl": about(0.05 * skill**2),
        "entropy": about(1.3 - skill),
        "clip_ratio/region_mean": about(0.002),
        "reward": fmean(score.total for score in scores),
        "reward_std": fmean(map(stdev, totals)),
        **{f"rewards/{n}/mean": fmean(s.terms[n] for s in scores) for n in scores[0].terms},
        "frac_reward_zero_std": fmean(len(set(row)) == 1 for row in totals),
        "completions/mean_length": about(90 - 50 * skill),
        "completions/max_length": about(160 - 50 * skill),
        "completions/clipped_ratio": about(0.2 * (1 - skill)),
        "rollout/tokens_per_s": about(400),
        "sampling/logp_diff_mean": about(0.004),
        **{f"time/{name}_s": seconds for name, seconds in times.items()},
        "time/step_s": sum(times.values()) + 0.1,
        "memory/peak_gb": 2.0,
    }
    return metrics, groups, advantages


def write_run(folder, steps, *, seed=0, pace=5.0, method="grpo"):
    rng = random.Random(seed)
    with Reporter(folder, WatchSettings(), RunFacts(method, steps)) as reporter:
        reporter.start({"model": "example/tiny", "dataset": "sums.jsonl"})
        reporter.eval(0, {"eval/accuracy": 0.1})
        for step in range(1, steps + 1):
            metrics, groups, advantages = learning_step(step, steps, rng, pace)
            reporter.step(metrics, groups, advantages)
            if step % max(1, steps // 5) == 0:
                reporter.eval(step, {"eval/accuracy": metrics["rewards/accuracy/mean"]})
        reporter.end({"ok": True, "steps": steps})
    return folder


def _attempts(number, skill, rng):
    a, b = rng.randrange(10, 99), rng.randrange(10, 99)
    completions, scores = [], []
    for _ in range(8):
        answer = a + b if rng.random() < skill else a + b + rng.choice([-10, -1, 1, 10])
        text = (
            f"The tens of {a} and {b} make {a // 10 * 10 + b // 10 * 10}, and the ones make "
            f"{a % 10 + b % 10}. Putting the two parts together gives {answer}."
        )
        thinks = rng.random() < skill + 0.1
        text = f"<think>{text}</think>\n\\boxed{{{answer}}}" if thinks else text
        terms = {"accuracy": float(answer == a + b), "format": float(thinks)}
        completions.append(Completion((Turn((1,), (2,) * (len(text) // 3), ()),), text))
        scores.append(Score(terms["accuracy"] + 0.2 * terms["format"], terms, {}, str(answer)))
    question = f"What is {a} + {b}?"
    prompt = Prompt((1,), f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    group = Group(Problem(question, str(a + b)), prompt, tuple(completions), Draw(number, 0))
    return ScoredGroup(group, tuple(scores))

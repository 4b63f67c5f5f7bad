"""Decides whether a run has succeeded. One that could not have learned anything has not.

A run whose groups only lacked reward variance still succeeds: the health warnings explain it.
"""

from collections.abc import Sequence

import mlx.core as mx

from pmetal.checkpoints.state import TrainerState
from pmetal.errors import RunError
from pmetal.models.pack import Pack
from pmetal.models.policy import Policy
from pmetal.records import Group, Prompt, ScoredGroup, Turn

_PATIENCE = 20  # steps with no score at all, after which a run does not wait for its end
_PROBE_TOKENS = 16
_LARGEST_REWARD = mx.finfo(mx.float32).max


def check_success(initial: TrainerState, now: TrainerState, has_ended: bool) -> None:
    """Raises if the whole run, or the part of it since `initial`, was bound to learn nothing."""
    for start in (TrainerState(), initial):
        steps = now.step - start.step
        is_unscored = steps and now.unscored_steps - start.unscored_steps == steps
        if is_unscored and (has_ended or steps >= _PATIENCE):
            raise RunError(
                f"The rewards scored no completion in {steps} steps: they failed, or returned "
                "None, on every one. The `failures` in completions.jsonl say why. Fix that, and "
                "try it with `pmetal score`."
            )
        skipped = now.skipped_updates - start.skipped_updates
        if has_ended and skipped and now.updated_steps == start.updated_steps:
            raise RunError(
                f"No update was made: the gradient was not finite in all {skipped} that were "
                "tried. If the rewards are huge, scale them down or drop --no-scale-rewards. "
                "Otherwise lower --learning-rate, or use --dtype bfloat16."
            )


def check_rewards(groups: Sequence[ScoredGroup]) -> None:
    """Raises on a reward that float32 cannot hold, such as `-sys.float_info.max` for a failure."""
    for scored in groups:
        for total in (score.total for score in scored.scores):
            if total and abs(total) > _LARGEST_REWARD:
                raise RunError(
                    f"A completion of {scored.group.problem.origin} got a reward of {total:.2g}, "
                    "which is too large to compute with. Scale the rewards down, "
                    "and return None to leave a completion out."
                )


def check_new_weights(policy: Policy, group: Group) -> None:
    """Runs the updated policy on a few tokens, so that weights that overflow are never saved."""
    ids = (*group.prompt.ids, 0)[: _PROBE_TOKENS + 1]
    if len(ids) < 2:  # a task app's episode that failed before its first turn
        return
    probe = Group(group.problem, Prompt(ids[:1], ""), ())
    logprobs, _ = policy.logprobs(Pack([(probe, [Turn(ids[:1], ids[1:], ())])]), 1.0)
    if not mx.isfinite(logprobs).all():
        raise RunError(
            "After this step's update the model's log-probs were not finite, so the step was "
            "dropped. Lower --learning-rate. For a float16 model, also try --dtype bfloat16."
        )

"""The rewards of `pmetal grpo` and `pmetal eval`, and the instruction that goes with them."""

from pmetal.config.commands import EvalSettings, GrpoSettings
from pmetal.config.sections import RewardSettings
from pmetal.evaluation.figures import measure_of
from pmetal.models.chat import ASK_FOR_BOX
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.tools.rewards import environment_rewards, in_workers
from pmetal.rollout.tools.toolbox import Toolbox


def make_scorer(
    settings: GrpoSettings | EvalSettings, has_gold: bool, toolbox: Toolbox | None = None
) -> Scorer:
    fraction = settings.objective.overlong_fraction if isinstance(settings, GrpoSettings) else 0
    rewards = choose_rewards(
        settings.section(RewardSettings, reward_messages=settings.reward_messages or bool(toolbox)),
        has_gold=has_gold,
        reasoning=settings.reasoning_rewards,
        overlong=(settings.max_completion_length, fraction) if fraction else None,
        task=settings.task_url is not None,
        environment=environment_rewards(toolbox) if toolbox else (),
    )
    return Scorer(in_workers(rewards, toolbox) if toolbox and toolbox.has_environments else rewards)


def instruction_for_rewards(scorer: Scorer) -> str:
    """Only `accuracy` looks for a box, so only with it is the model asked for one."""
    return ASK_FOR_BOX if measure_of(scorer) == "accuracy" else ""

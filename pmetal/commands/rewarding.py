"""The rewards of `pmetal grpo` and `pmetal eval`, and the instruction that goes with them."""

from pmetal.commands.loading import Instruct
from pmetal.config.commands import EvalSettings, GrpoSettings
from pmetal.config.sections import RewardSettings
from pmetal.data.dataset import Dataset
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
        may_be_empty=isinstance(settings, GrpoSettings) and bool(settings.teacher),
    )
    return Scorer(in_workers(rewards, toolbox) if toolbox and toolbox.has_environments else rewards)


def instruction_for_rewards(scorer: Scorer, dataset: Dataset) -> Instruct:
    """A reward that poses a task says what it needs. Of the others, only `accuracy` wants a box."""

    def choose(trained: str | None) -> str:
        asked = (r.reward.instruction(dataset.whole_split(), trained) for r in scorer.rewards)
        usual = box_or_as_trained(measure_of(scorer) == "accuracy", trained)
        return next((text for text in asked if text is not None), usual)

    return choose


def box_or_as_trained(wants_box: bool, trained: str | None) -> str:
    """A trained model keeps its instruction, unless that is another task's and a box is wanted."""
    return ASK_FOR_BOX if wants_box and trained != "" else trained or ""

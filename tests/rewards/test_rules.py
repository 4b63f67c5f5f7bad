import pytest

from pmetal.config.sections import RewardSettings
from pmetal.errors import InputError
from pmetal.records import Completion, Group, Problem, Prompt, Turn
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from tests.rewards.groups import completion, group, scorer_of, scores, totals

GOOD = r"<think>Two and two.</think> \boxed{%s}"


def chosen(*specs, has_gold=True, model=None, **options):
    settings = RewardSettings(reward=list(specs), reward_model=model, reward_model_weight=0.5)
    return choose_rewards(settings, has_gold=has_gold, **options)


def weights(*specs, **options):
    return {term.name: term.weight for term in chosen(*specs, **options)}


def test_flags_add_to_the_default_and_reward_replaces_it():
    assert weights() == {"accuracy": 1}
    assert weights(model="a/b") == {"accuracy": 1, "reward_model": 0.5}
    assert weights("format@3", reasoning=True) == {"format": 3, "repetition": 0.2}
    assert weights(task=True, overlong=(10, 0.2)) == {"task": 1, "overlong": 1}
    assert weights("task@2", task=True, overlong=(10, 0.0)) == {"task": 2}


def test_functions_get_distinct_names():
    names = weights(lambda: 0, lambda: 1, "builtins:format@-1")
    assert names == {"lambda": 1, "lambda_2": 1, "format_2": -1}


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ((), "nothing to reward"),
        (("accuracy",), "--response-column"),
        (("acuracy",), "Unknown reward 'acuracy'.*accuracy"),
        (("format@much",), "must be a number"),
        (("format@nan",), "must be a number"),
        (("format", "format@2"), "twice"),
        (("absent.py:f",), "no file absent.py"),
        (("absent_module.x:f",), "no module absent_module"),
    ],
)
def test_a_bad_choice_is_refused_at_once(specs, message):
    with pytest.raises(InputError, match=message):
        chosen(*specs, has_gold=False)


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        (GOOD % 4, False, 1),
        ("<thinking>So.</thinking><answer>4</answer>", False, 1),
        (r"So.</think>\boxed{4}", True, 1),
        (r"So.</think>\boxed{4}", False, 0.25),
        (r"<think>So.</think>\boxed{4}", True, 0.75),
        ("<think>So.</think>", False, 0.75),
        (r"Well. <think>So.</think>\boxed{4}", False, 0.75),
        (r"<think>a</think><think>b</think>\boxed{4}", False, 0.75),
        (r"<think> </think>\boxed{4}", False, 0.25),
        (r"<think>So \boxed{4}", False, 0.25),
        ("4", False, 0),
    ],
)
def test_format_gives_partial_credit(text, opened, expected):
    with scorer_of("format") as scorer:
        assert totals(scorer, group(text, opens_thinking=opened)) == [expected]


def test_repetition_punishes_loops_and_not_working():
    working = " ".join(f"Then {n} + {n + 3} = {2 * n + 3}." for n in range(30))
    loops = ["Wait, let me check. " * 40, "再算一次" * 60, "1" * 900]
    with scorer_of("repetition") as scorer:
        assert totals(scorer, group("", working)) == [0, 0]
        assert all(-1 <= total < -0.9 for total in totals(scorer, group(*loops)))


@pytest.mark.parametrize("specs", [(), ("accuracy@0.1",)])
def test_the_worst_right_answer_outranks_the_best_wrong_one(specs):
    with Scorer(chosen(*specs, reasoning=True, overlong=(100, 0.2))) as scorer:
        right, wrong = totals(scorer, group("and so on " * 900 + "is 4", GOOD % 5, gold="4"))
    assert right > wrong > 0


def test_overlong_ramps_over_the_end_of_the_longest_turn():
    lengths = [(80,), (90,), (100,), (60, 85, 60)]
    tries = [Completion(tuple(Turn((), (0,) * n, ()) for n in turns), "") for turns in lengths]
    with Scorer(chosen(overlong=(100, 0.2))) as scorer:
        found = totals(scorer, Group(Problem("q"), Prompt((), ""), tuple(tries)))
    assert found == [0, -0.5, -1, -0.25]


def test_an_episode_that_failed_is_a_failure_of_the_task_term():
    episodes = (completion("", task_reward=0.5), completion("", task_failure="HTTP 500"))
    with Scorer(chosen(task=True)) as scorer:
        done, failed = scores(scorer, Group(Problem("", None, "seed 3"), Prompt((), ""), episodes))
    assert (done.total, failed.total, failed.failures) == (0.5, None, {"task": "seed 3: HTTP 500"})

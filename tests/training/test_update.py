from collections import defaultdict
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx.optimizers import AdamW

from pmetal.config.sections import ModelSettings, WeightSettings
from pmetal.distributed.world import World
from pmetal.engine.finite import NotFinite
from pmetal.errors import RunError
from pmetal.models.loading import load_policy
from pmetal.objective.batch import minibatches
from pmetal.objective.presets import PRESETS, Algorithm
from pmetal.records import Turn
from pmetal.training.optimiser import Optimiser, OptimiserState
from pmetal.training.update import Updater
from tests.emulator import as_gpu
from tests.naive import group_of, naive_logprobs, random_ids, relative_error, tiny_policy
from tests.tiny import FAMILIES, PLAIN_FAMILY, checkpoint

TWICE = random_ids(6, 1)
GROUPS = [
    group_of(random_ids(11, 0), random_ids(12, 1), TWICE, TWICE, TWICE[:3], (9,), random_ids(9, 1)),
    group_of(random_ids(3, 0), random_ids(2, 2), random_ids(5, 2), number=1),
]
ADVANTAGES = [[1.0, -0.5, 0.7, -1.2, 0.3, -0.2], [0.9, -0.9]]
GRPO = Algorithm()


def updater(policy, algorithm=GRPO, rate=1e-3, **options):
    state = OptimiserState.fresh(policy.weights)
    optimiser = Optimiser(state, WeightSettings(learning_rate=rate), total_steps=10)
    return Updater(policy, optimiser, algorithm, World(), temperature=0.7, **options)


def fast_gradients(policy, groups=GROUPS, advantages=ADVANTAGES, **options):
    (batch,) = minibatches(groups, advantages, GRPO, 16)
    update = updater(policy, **options)
    with policy.training():
        return update.gradients(update.micro_batches(batch, 1), defaultdict(float))


def naive_gradients(policy, groups=GROUPS, advantages=ADVANTAGES):
    completions = [c for group in groups for c in group.completions]

    def loss(weights):
        policy.set_weights(weights)
        means = [
            mx.concatenate([naive_logprobs(policy.model, turn, 0.7) for turn in c.turns]).mean()
            for c in completions
        ]
        return -(mx.stack(means) * mx.array([a for row in advantages for a in row])).mean()

    with policy.training(), policy.with_weights(policy.weights):
        return mx.grad(loss)(policy.weights)


@pytest.mark.parametrize("family", [*FAMILIES, PLAIN_FAMILY])
def test_gradients_equal_the_naive_ones_for_any_micro_batch_size(family):
    policy = tiny_policy(family)
    expected = naive_gradients(policy)
    for options in ({}, {"recompute": True}, {"micro_batch_tokens": 25}, {"micro_batch_tokens": 1}):
        assert relative_error(fast_gradients(policy, logit_rows=7, **options), expected) < 2e-5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", None), ("bfloat16", 4), ("float32", 4)])
def test_low_precision_gradients_equal_the_naive_ones(family, dtype, bits, half_precision_experts):
    policy = tiny_policy(family, dtype, bits)
    error = relative_error(fast_gradients(policy), naive_gradients(policy))
    assert error < (2e-5 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])  # tied and untied heads
def test_gradients_of_all_weights_equal_the_naive_ones(family):
    policy = tiny_policy(family, lora=False)
    policy.model.unfreeze()
    expected = naive_gradients(policy)
    for recompute in (False, True):
        ours = fast_gradients(policy, recompute=recompute, logit_rows=7)
        assert relative_error(ours, expected) < 2e-5


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", PLAIN_FAMILY])
def test_each_turn_is_trained_in_the_context_that_it_was_sampled_in(family):
    prompt, reply, tool = random_ids(5, 0), random_ids(4, 1), random_ids(3, 2)
    opening = Turn(prompt, reply, ())
    appended = [opening, Turn(prompt + reply + tool, (5, 6), ())]
    rewritten = [opening, Turn(prompt + reply[2:] + tool, (7, 8), ())]
    groups = [
        group_of(prompt, appended, rewritten),
        group_of(prompt, appended, [Turn(tool, (1, 2), ())], number=1),  # nothing in common
    ]
    policy, advantages = tiny_policy(family), [[1.0, -0.6], [0.5, -1.0]]
    expected = naive_gradients(policy, groups, advantages)
    assert relative_error(fast_gradients(policy, groups, advantages), expected) < 2e-5


@pytest.mark.parametrize(("micro_batch_tokens", "recomputed"), [(18, False), (17, True)])
def test_an_episode_that_exceeds_the_micro_batch_size_is_checkpointed(
    micro_batch_tokens, recomputed, monkeypatch
):
    turns = [Turn(random_ids(8, seed), (5, 6), ()) for seed in range(2)]
    policy, seen = tiny_policy(), []
    logprobs = policy.logprobs
    monkeypatch.setattr(policy, "logprobs", lambda *a, **k: seen.append(k) or logprobs(*a, **k))
    fast_gradients(
        policy, [group_of(turns[0].context, turns)], [[1.0]], micro_batch_tokens=micro_batch_tokens
    )
    assert [options["recompute"] for options in seen] == [recomputed]


def with_residual_stream(dtype, size, lora=True):
    """The same float16 weights in any type. `size` divides the stream's gradient, and no logit."""
    folder = checkpoint("llama", "float16", tie_word_embeddings=False, rms_norm_eps=1e-12)
    policy = load_policy(folder, ModelSettings(model=str(folder), dtype=dtype))
    for path, module in policy.model.named_modules():
        if path.endswith(("embed_tokens", "o_proj", "down_proj")):
            module.weight = module.weight * size
    policy.add_lora(4, 8, None, 0) if lora else policy.model.unfreeze()
    return policy


@pytest.mark.parametrize(
    ("stream", "factor", "lora"),
    [
        (1024, 2**-17, True),  # a real model's activations, and 131,072 tokens
        (1024, 2**-60, True),
        (1, 2**40, True),
        (2**-8, 1, True),  # the first loss scale overflows
        (1, 2**-17, False),
    ],
)
def test_float16_gradients_are_exact_at_any_batch_size_and_advantage(stream, factor, lora):
    advantages = [[factor * advantage for advantage in group] for group in ADVANTAGES]
    policy = with_residual_stream("float16", stream, lora)
    scaled = fast_gradients(policy, advantages=advantages, micro_batch_tokens=25)
    expected = fast_gradients(with_residual_stream("float32", stream, lora))
    assert relative_error({name: g / factor for name, g in scaled.items()}, expected) < 0.01


def test_a_float16_loss_with_no_slope_has_a_zero_gradient():
    policy = tiny_policy(dtype="float16")
    policy.reference, algorithm = policy.weights, Algorithm(beta=0.1)
    batches = minibatches(GROUPS[1:], [[0.0, 0.0]], algorithm, 16)
    assert updater(policy, algorithm).step(batches, 1)["grad_norm"] == 0


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("algorithm", [GRPO, Algorithm(beta=0.1), PRESETS["gspo"]])
def test_logprobs_that_are_not_finite_end_the_update_before_any_change(dtype, algorithm):
    update = updater(tiny_policy(dtype=dtype), algorithm)
    before = update.optimiser.state
    update.policy.model.model.norm.weight[0] = float("nan")
    with pytest.raises(NotFinite, match=r"in the update.*model\.norm\.weight"):
        update.step(minibatches(GROUPS, ADVANTAGES, algorithm, 16), 1)
    assert update.optimiser.state is before


def test_the_metal_kernel_gives_the_same_gradients():
    policy = tiny_policy()
    with as_gpu() as launches:
        ours = fast_gradients(policy)
    assert launches["logprob"]
    assert relative_error(ours, naive_gradients(policy)) < 2e-5


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", PLAIN_FAMILY])
def test_dropout_is_the_same_whatever_the_memory_plan(family):
    policy = tiny_policy(family)
    without = fast_gradients(policy)
    policy.network.lora_state.dropout = 0.3
    whole = fast_gradients(policy)
    assert relative_error(whole, without) > 0.1
    assert (
        relative_error(fast_gradients(policy, recompute=True, micro_batch_tokens=20), whole) < 2e-5
    )


def test_a_prompt_and_repeated_text_are_run_once():
    metrics = updater(tiny_policy()).step(minibatches(GROUPS, ADVANTAGES, GRPO, 16), 1)
    assert metrics["update/positions"] == (11 + 11 + 5 + 8) + (3 + 1 + 4)


def test_a_group_with_equal_rewards_is_skipped_and_stays_in_the_normaliser():
    policy, no_variance = tiny_policy(), [ADVANTAGES[0], [0.0, 0.0]]
    expected = naive_gradients(policy, advantages=no_variance)
    assert relative_error(fast_gradients(policy, advantages=no_variance), expected) < 2e-5
    assert (
        updater(policy).step(minibatches(GROUPS, no_variance, GRPO, 16), 1)["update/positions"]
        == 35
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_one_step_raises_the_advantaged_completion(preset):
    policy, algorithm = tiny_policy(lora=False), PRESETS[preset]
    policy.add_lora(16, 32, None, 0)
    good, bad = (c.turns[0] for c in GROUPS[1].completions)
    before = [naive_logprobs(policy.model, turn).sum().item() for turn in (good, bad)]
    batches = minibatches(GROUPS[1:], ADVANTAGES[1:], algorithm, 16)
    updater(policy, algorithm, WeightSettings().learning_rate).step(batches, 1)
    assert naive_logprobs(policy.model, good).sum().item() > before[0]
    assert naive_logprobs(policy.model, bad).sum().item() < before[1]


def test_with_dropout_old_new_and_reference_agree_until_the_weights_move():
    policy, algorithm = tiny_policy(), replace(PRESETS["gspo"], beta=0.1)
    policy.network.lora_state.dropout, policy.reference = 0.3, policy.weights
    batches = minibatches(GROUPS, ADVANTAGES, algorithm, 16)
    still = updater(policy, algorithm, rate=1e-30).step(batches, 1)
    assert still["clip_ratio/region_mean"] == 0
    assert still["kl"] < 1e-10
    moving = updater(policy, algorithm).step(batches, 1)
    assert moving["clip_ratio/region_mean"] > 0
    assert moving["kl"] > 1e-5


def test_bfloat16_logprobs_are_normalised_in_float32():
    layer = tiny_policy(dtype="bfloat16").network.head
    hidden = (8 * mx.random.normal((50, 64), key=mx.random.key(0))).astype(mx.bfloat16)
    logits = hidden.astype(mx.float32) @ layer.layer.weight.astype(mx.float32).T
    ours, _ = layer.logprobs(hidden, mx.zeros(50, mx.int32), 1.0, differentiable=False)
    assert mx.abs(ours - (logits[:, 0] - mx.logsumexp(logits, axis=-1))).max() < 1e-4


def test_the_loss_runs_in_training_mode_and_leaves_eval_mode(monkeypatch):
    policy, modes = tiny_policy("qwen3_5"), []
    layer = type(policy.network.blocks[0].linear_attn)
    call = layer.__call__
    monkeypatch.setattr(layer, "__call__", lambda m, *a: modes.append(m.training) or call(m, *a))
    updater(policy).step(minibatches(GROUPS, ADVANTAGES, GRPO, 16), 1)
    assert set(modes) == {True}
    assert not policy.model.training


def test_a_non_finite_update_changes_nothing_and_a_streak_ends_the_run():
    update = updater(tiny_policy())
    before = update.optimiser.state
    batches = minibatches(GROUPS[1:], [[float("inf"), 1.0]], GRPO, 16)
    assert update.step(batches, 1)["update/skipped"] == 1
    assert update.optimiser.state is before
    assert relative_error(update.policy.weights, before.weights) == 0
    with pytest.raises(RunError, match=r"rewards are huge.*--learning-rate"):
        for step in range(2, 20):
            update.step(batches, step)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, rates):
    settings = WeightSettings(learning_rate=1, lr_schedule=schedule, warmup_steps=2)
    optimiser = Optimiser(OptimiserState.fresh({}), settings, total_steps=6)
    assert [optimiser.rate(step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


def test_an_update_that_would_overflow_the_weights_is_skipped():
    state = OptimiserState.fresh({"w": mx.array([-3e38])})
    optimiser = Optimiser(state, WeightSettings(learning_rate=1e38), 1)
    assert optimiser.apply({"w": mx.ones(1)}, 1) is None and optimiser.state is state


def test_minibatches_with_no_gradient_do_not_break_a_streak_of_skips():
    optimiser = Optimiser(OptimiserState.fresh({"w": mx.zeros(1)}), WeightSettings(), 1)
    with pytest.raises(RunError, match="in a row"):
        for gradient in [1e25, 0.0] * 8:
            optimiser.apply({"w": mx.array([gradient])}, 1)


def test_gradients_are_clipped_and_the_norm_is_reported_unclipped():
    optimiser = Optimiser(
        OptimiserState.fresh({"w": mx.zeros(2)}), WeightSettings(learning_rate=1e-5), 1
    )
    assert optimiser.apply({"w": mx.array([30.0, 40.0])}, 1) == pytest.approx(50)
    assert optimiser.state.m["w"].tolist() == pytest.approx([0.06, 0.08])
    assert optimiser.state.weights["w"].tolist() == pytest.approx([-1e-5, -1e-5], rel=1e-3)


def test_updates_over_several_flat_buffers_are_those_of_mlxs_adamw(monkeypatch):
    monkeypatch.setattr("pmetal.models.flat._SMALLEST", 20)
    shapes = {"d": (3, 2), "a": (4,), "c": (5, 5), "b": (2, 2, 2), "e": (1,)}
    random = np.random.default_rng(0)
    expected, *gradients = (
        {name: mx.array(random.normal(size=shape), mx.float32) for name, shape in shapes.items()}
        for _ in range(4)
    )
    settings = WeightSettings(learning_rate=0.1, max_grad_norm=0)
    optimiser = Optimiser(OptimiserState.fresh(expected), settings, 3)
    adam = AdamW(0.1, weight_decay=0, bias_correction=True)
    for step, gradient in enumerate(gradients, start=1):
        optimiser.apply(gradient, step)
        expected = adam.apply_gradients(gradient, expected)
    assert [x.size for x in optimiser.state.weights.buffers] == [12, 25, 7]
    for name, weight in expected.items():
        np.testing.assert_allclose(optimiser.state.weights[name], weight, atol=1e-5)

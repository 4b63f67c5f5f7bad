import json
import logging

import mlx.core as mx
import pytest
from mlx_lm.models import llama

from pmetal.engine.fallback import FallbackRunner
from pmetal.models import internals, trial
from pmetal.models.adapter import Adapter
from pmetal.models.config import mlx_config
from pmetal.models.corrections import limited_to
from pmetal.models.fallback import FallbackModel
from pmetal.models.pack import Pack
from pmetal.models.packed import PackedModel
from pmetal.models.shrinking import shrunken_config
from tests import real_configs, tiny, tiny_configs
from tests.engine.test_engine import gap, requests
from tests.naive import finish, group_of, naive_logprobs, random_ids, tiny_engine, tiny_policy


def choice_for(family, **changes):
    """Makes the trial again, whatever an earlier one found."""
    config = mlx_config(tiny_configs.config_of(family, "float32", {}) | changes)
    return trial._choose.__wrapped__(json.dumps(config))


def change_attention(monkeypatch, change):
    call = llama.Attention.__call__
    monkeypatch.setattr(
        llama.Attention, "__call__", lambda m, x, *a, **k: change(call(m, x, *a, **k), *a, **k)
    )


def test_a_family_that_has_no_entry_is_packed():
    assert choice_for("llama", model_type="ernie4_5", use_bias=False) == trial.Choice("packed")


def test_a_block_that_mixes_tokens_in_a_way_of_its_own_is_not_packed(monkeypatch):
    change_attention(monkeypatch, lambda y, *_, **__: y + 0.05 * mx.cumsum(y, axis=1))
    assert choice_for("llama") == trial.Choice(
        "unbatched", "its logits come out differently on packed tokens"
    )


def test_a_window_that_the_packed_path_would_miss_is_noticed(monkeypatch):
    window = {"sliding_window_pattern": 2, "sliding_window": 4096, "head_dim": 16}
    assert choice_for("llama", model_type="cohere2", **window).path == "packed"
    monkeypatch.setattr(internals.PassThroughCache, "make_mask", lambda *_, **__: None)
    assert choice_for("llama", model_type="cohere2", **window).path == "batched"


def test_a_gradient_that_would_be_wrong_is_noticed(monkeypatch):
    def detaching(y, mask=None, cache=None):
        return y if cache is None else mx.stop_gradient(y)

    change_attention(monkeypatch, detaching)
    assert choice_for("llama") == trial.Choice(
        "batched", "its gradients come out differently on packed tokens"
    )


def test_a_tail_that_is_no_scale_or_cap_is_noticed(monkeypatch):
    call = llama.Model.__call__
    monkeypatch.setattr(llama.Model, "__call__", lambda *a, **k: mx.clip(call(*a, **k), -0.5, 0.5))
    assert choice_for("llama").path == "batched"


def test_a_model_whose_code_names_token_ids_is_not_run_on_a_small_vocabulary():
    own = {"dense_attention_every_n_layers": 1, "ff_intermediate_size": 64, "gegelu_limit": 1.0}
    choice = choice_for("llama", model_type="phi3small", layer_norm_epsilon=1e-5, **own)
    assert choice.path == "unbatched" and "whole vocabulary" in choice.reason


@pytest.mark.slow
@pytest.mark.parametrize("name", real_configs.CONFIGS)
def test_the_published_shapes_are_packed_with_room_for_other_rounding(name, monkeypatch):
    monkeypatch.setattr(trial, "_TOLERANCE", trial._TOLERANCE / 30)
    config = limited_to(mlx_config(real_configs.CONFIGS[name]), 3072)
    assert trial._choose.__wrapped__(json.dumps(config)) == trial.Choice("packed")


@pytest.mark.slow
def test_a_wrapper_that_has_a_default_vocabulary_is_packed():
    config = real_configs.CONFIGS["Gemma-4-E2B"] | {"model_type": "gemma4_unified"}
    assert trial.choose_path(mlx_config(config)) == trial.Choice("packed")


def test_the_delta_rules_heads_shrink_to_numbers_that_divide():
    config = real_configs.CONFIGS["Qwen3.5-4B"]["text_config"] | {"num_attention_heads": 12}
    small = shrunken_config(config)
    assert small["linear_num_value_heads"] % small["linear_num_key_heads"] == 0


def test_the_fallback_decodes_a_batch_in_one_call_and_says_why_it_is_taken(caplog, monkeypatch):
    with caplog.at_level(logging.WARNING, "pmetal"):
        policy = tiny_policy(tiny.PLAIN_FAMILY)
    assert "fallback path, since its logits come out differently" in caplog.text
    engine, rows, call = tiny_engine(policy), [], type(policy.model).__call__
    assert isinstance(engine.runner, FallbackRunner)
    with monkeypatch.context() as patch:
        spy = lambda model, ids, **k: rows.append(len(ids)) or call(model, ids, **k)  # noqa: E731
        patch.setattr(type(policy.model), "__call__", spy)
        seqs = finish(engine, requests([3, 9], 3, max_tokens=4))
    assert rows == [1, 1, 6, 6, 6] and gap(policy, seqs).max() < 1e-4


@pytest.mark.slow
def test_longrope_is_packed_only_within_its_original_context(caplog):
    limit = json.loads((tiny.checkpoint("phi4_mini") / "config.json").read_text())[
        "original_max_position_embeddings"
    ]
    short, long = (tiny_policy("phi4_mini", longest=limit + extra) for extra in (0, 1))
    assert isinstance(short.network, PackedModel) and short.context == limit
    assert isinstance(long.network, FallbackModel) and not long.network.is_batched
    assert f"its RoPE changes beyond {limit} tokens" in caplog.text
    ids = mx.array([random_ids(limit, 0)])
    assert mx.allclose(short.model(ids), long.model(ids), atol=1e-5)
    seqs = finish(tiny_engine(long), requests([limit - 3], 2, max_tokens=3))
    assert gap(long, seqs).max() < 1e-4


def test_an_adapter_on_the_head_counts_on_the_packed_path():
    policy = tiny_policy("llama", lora=False, tie_word_embeddings=False)
    weights = {"lm_head.lora_a": mx.ones((64, 2)), "lm_head.lora_b": mx.eye(2, tiny.VOCAB_SIZE)}
    policy.load_adapter(Adapter(weights, 1.0))
    group = group_of(random_ids(5, 0), (0, 1, 9))
    (turn,) = group.completions[0].turns
    ours, _ = policy.logprobs(Pack([(group, [turn])]), 1.0)
    assert mx.allclose(ours, naive_logprobs(policy.model, turn), atol=1e-4)

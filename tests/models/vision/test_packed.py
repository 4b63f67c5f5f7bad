import json
import shutil
from dataclasses import replace
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from pmetal.data.images import read_image
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.errors import InputError
from pmetal.models.adapter import Adapter
from pmetal.models.adapter_import import read_adapter
from pmetal.models.pack import Pack
from pmetal.models.vision.features import FeatureCache
from pmetal.records import Group, Problem
from tests.emulator import as_gpu
from tests.naive import finish, relative_error, tiny_engine
from tests.oracles.record_vision import COMPLETION, FIXTURE
from tests.tiny_vision import (
    FAMILIES,
    change_adapter,
    checkpoint,
    mixed_problems,
    model_files,
    pack_of,
    picture,
    save_adapter,
)

KINDS = ("qwen2_vl", "qwen3_vl", "idefics3")


@cache
def loaded(family):
    files = model_files(family)
    return change_adapter(files.load()), [files.chat.render(p) for p in mixed_problems()]


def logprobs(policy, prompts, *completions):
    return np.array(policy.logprobs(pack_of(prompts, *completions), 1.0)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_step_has_the_prompts_and_logprobs_of_transformers(family):
    policy, prompts = loaded(family)
    rows = json.loads(FIXTURE.read_text())[family]
    assert [list(prompt.ids) for prompt in prompts] == [row["ids"] for row in rows]
    ours = logprobs(policy, prompts, COMPLETION).reshape(len(rows), -1)
    np.testing.assert_allclose(ours, [row["logprobs"] for row in rows], atol=1e-3)


@pytest.mark.parametrize("family", KINDS)
def test_the_sampler_agrees_with_the_trainer_when_prefills_cut_through_pictures(family):
    policy, prompts = loaded(family)
    requests = [Request(p, key, 4 + key, SamplingParams(0.7)) for p in prompts for key in range(2)]
    rows = finish(tiny_engine(policy, prefill_tokens=13, max_seqs=5), requests)
    pack = Pack([(Group(Problem(""), row.request.prompt, ()), [row.turn]) for row in rows])
    sampled = [x for row in rows for x in row.logprobs]
    np.testing.assert_allclose(policy.logprobs(pack, 0.7)[0], sampled, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("idefics3", marks=pytest.mark.slow)])
def test_the_compiled_pass_of_a_mac_samples_the_same(family):
    policy, prompts = loaded(family)
    requests = [Request(prompt, 0, 3) for prompt in prompts[:3]]
    expected = finish(tiny_engine(policy), requests)
    with as_gpu():
        engine = tiny_engine(policy)
        seqs = [engine.submit(request) for request in requests]
        engine.step()
        mx.enable_compile()  # only now, since the prefill has mlx-vlm's compiled functions
        finish(engine, [])
    assert engine.runner.traces == 1
    for seq, other in zip(seqs, expected, strict=True):
        assert seq.logprobs == pytest.approx(other.logprobs, abs=1e-4)


@pytest.mark.parametrize("family", KINDS)
def test_swapping_a_picture_changes_only_its_own_rows_logprobs(family):
    policy, (first, *others) = loaded(family)
    swapped = replace(first, images=(picture((100, 70), seed=9),))
    before, after = (logprobs(policy, [p, *others], COMPLETION) for p in (first, swapped))
    change = abs(before - after).reshape(4, -1).max(1)
    assert change[0] > 0.02
    assert change[1:].max() < 1e-6


@pytest.mark.parametrize("family", KINDS)
def test_mlx_vlm_loads_the_adapter_and_takes_a_sampled_placeholder_as_text(family, tmp_path):
    from mlx_vlm.trainer import apply_lora_layers
    from mlx_vlm.utils import load_model
    from transformers import Idefics3ImageProcessorPil, Qwen2VLImageProcessorPil

    policy, (_, text, pictured, _) = loaded(family)
    save_adapter(tmp_path, policy, checkpoint(family))
    kind, options = Qwen2VLImageProcessorPil, {}
    if family == "idefics3":
        kind, options = Idefics3ImageProcessorPil, {"size": {"longest_edge": 60}}
    prepare = kind.from_pretrained(checkpoint(family), **options)
    pixels = prepare([read_image(pictured.images[0])], return_tensors="np")
    for prompt, ids, inputs in (
        (pictured, COMPLETION, {name: mx.array(x) for name, x in pixels.items()}),
        (text, (72, policy.network.processor.placeholder_id, 105), {"pixel_values": None}),
    ):
        # A new model each time: mlx-vlm's Qwen2-VL keeps the last call's positions.
        model = apply_lora_layers(load_model(checkpoint(family)), tmp_path)
        logits = model(mx.array([prompt.ids + ids]), **inputs).logits[0, len(prompt.ids) - 1 : -1]
        theirs = nn.log_softmax(logits)[mx.arange(len(ids)), mx.array(ids)]
        np.testing.assert_allclose(logprobs(policy, [prompt], ids), theirs, atol=1e-4)
    assert read_adapter(tmp_path).renamed_for(policy.model).weights.keys() == policy.weights.keys()


@pytest.mark.parametrize("family", KINDS)
def test_shared_prompts_and_recomputed_blocks_give_the_gradients_of_single_rows(family):
    policy, prompts = loaded(family)
    weights = policy.weights
    completions = (COMPLETION, (7, policy.network.processor.placeholder_id, 9))

    def gradients(packs, recompute):
        def loss(weights):
            policy.set_weights(weights)
            options = {"differentiable": True, "recompute": recompute}
            return sum(policy.logprobs(pack, 1.0, **options)[0].sum() for pack in packs)

        with policy.with_weights(weights):
            return mx.grad(loss)(weights)

    singles = [pack_of([prompt], ids) for prompt in prompts[:3] for ids in completions]
    shared = gradients([pack_of(prompts[:3], *completions)], recompute=True)
    assert relative_error(shared, gradients(singles, recompute=False)) < 1e-4
    assert all(name.startswith("language_model.") for name in shared)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_rotary_kernel_that_only_a_mac_has_is_never_reached(family, monkeypatch):
    from mlx_vlm.models import rope_utils

    policy, prompts = loaded(family)
    expected = logprobs(policy, prompts[:1], COMPLETION)
    monkeypatch.setattr(rope_utils.MRoPERotaryEmbedding, "apply_rotary", None)
    monkeypatch.setattr(rope_utils, "_maybe_fast_precomputed_rotary", None)
    np.testing.assert_array_equal(logprobs(policy, prompts[:1], COMPLETION), expected)


@pytest.mark.parametrize("family", KINDS)
def test_bfloat16_stays_bfloat16_and_near_float32(family):
    policy, prompts = loaded(family)
    low = model_files(family, dtype="bfloat16").load()
    pack = pack_of(prompts[2:3], COMPLETION)
    assert low.network.hidden(pack.ids, pack).dtype == mx.bfloat16
    with policy.as_reference():
        exact = logprobs(policy, prompts[2:3], COMPLETION)
    np.testing.assert_allclose(low.logprobs(pack, 1.0)[0], exact, atol=0.15)


def test_an_adapter_on_the_tower_is_refused():
    layer = "vision_tower.blocks.0.attn.proj"
    weights = {f"{layer}.lora_a": mx.ones((32, 2)), f"{layer}.lora_b": mx.ones((2, 32))}
    with pytest.raises(InputError, match="the vision tower stays frozen"):
        model_files("qwen2_vl").load().load_adapter(Adapter(weights, 1.0))


def test_a_rotary_base_that_mlx_vlm_would_ignore_is_read(tmp_path, caplog):
    folder = shutil.copytree(checkpoint("idefics3"), tmp_path / "saved")
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    text["rope_parameters"] = {"rope_theta": text.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config))
    loaded = model_files("idefics3", model=str(folder)).load()
    assert loaded.model.language_model.layers[0].self_attn.rope.base == 100
    assert "mlx-vlm alone would misread" in caplog.text


def test_the_feature_cache_drops_the_least_recently_used_to_stay_within_its_bound():
    encoded = []
    features = FeatureCache(lambda key: encoded.append(key) or mx.zeros(key), limit_bytes=4 * 25)
    assert [len(features[key]) for key in (10, 11, 10, 12, 10, 11, 99)][-1] == 99
    assert encoded == [10, 11, 12, 11, 99]
    assert features.nbytes <= features.limit_bytes

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.export.export import export_run
from pmetal.models.adapter_import import read_adapter
from pmetal.models.loading import load_policy
from tests import tiny
from tests.export import trained_runs
from tests.export.trained_runs import (
    logits_of,
    logits_with,
    make_peft_adapter,
    make_run,
    noise,
)
from tests.marks import slow


@pytest.mark.parametrize(("layers", "keys"), [(1, None), (-1, ["self_attn.v_proj"])])
def test_an_adapter_by_mlx_lm_gives_its_logits(tmp_path, layers, keys):
    model, _ = load_model(tiny.checkpoint())
    model.freeze()
    parameters = {"rank": 3, "scale": 20.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, layers, parameters)
    shapes = tree_flatten(model.trainable_parameters())
    weights = {name: mx.array(0.02 * noise(name, weight.shape)) for name, weight in shapes}
    model.load_weights(list(weights.items()), strict=False)
    mx.save_safetensors(tmp_path / "adapters.safetensors", weights)
    config = {"num_layers": layers, "lora_parameters": parameters}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(logits_with(tmp_path), logits_of(model), atol=1e-4)


def test_rslora_and_per_layer_patterns_give_pefts_logits(tmp_path):
    theirs = trained_runs.recorded("made-by-peft")["logits"]
    ours = logits_with(make_peft_adapter(tmp_path))
    np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", *slow(trained_runs.OTHER_FAMILIES)])
def test_pefts_names_lead_back_to_the_same_layers(tmp_path, family):
    trained = make_run(tmp_path / "run", family)
    export_run(tmp_path / "run", "peft", tmp_path / "peft")
    np.testing.assert_allclose(logits_with(tmp_path / "peft", family), trained, atol=1e-5)


@pytest.mark.parametrize("family", slow(trained_runs.JOINED_EXPERTS))
def test_an_adapter_on_joined_experts_gives_pefts_logits_and_fuses(tmp_path, family):
    theirs = trained_runs.recorded(f"{family}-made-by-peft")["logits"]
    folder, base = (
        trained_runs.make_peft_experts(tmp_path / "peft", family),
        tiny.checkpoint(family),
    )
    np.testing.assert_allclose(logits_with(folder, family)[: len(theirs)], theirs, atol=1e-4)
    export_run(folder, "mlx", tmp_path / "fused", model=str(base))
    fused = load_policy(tmp_path / "fused", ModelSettings(model="tiny")).model
    np.testing.assert_allclose(logits_of(fused)[: len(theirs)], theirs, atol=1e-4)


def test_joined_experts_are_refused_for_a_model_that_has_none(tmp_path):
    with pytest.raises(InputError, match="gate_up_proj"):
        logits_with(trained_runs.make_peft_experts(tmp_path / "peft", "gpt_oss"), "llama")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_parameters": ["experts.down_proj_bias"]}, "down_proj_bias"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"lora_alpha": "six"}, "inconsistent"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_adapter(make_peft_adapter(tmp_path, **options))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("adapter_model.safetensors", "adapter_model.bin", "pickle"),
        ("adapter_model.safetensors", "other", "missing or damaged"),
        ("adapter_config.json", "other", "has no adapter_config.json"),
    ],
)
def test_a_folder_says_what_it_lacks(tmp_path, old, new, message):
    (make_peft_adapter(tmp_path) / old).rename(tmp_path / new)
    with pytest.raises(InputError, match=message):
        read_adapter(tmp_path)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"a.m": mx.ones(4)}, r"it has a\.m"),
        ({"b.lora_a": mx.ones((4, 2))}, "b.lora_b"),
        ({"a.lora_b": mx.ones((3, 4))}, "not of rank 2"),
        ({"a.lora_b": mx.full((2, 4), mx.nan)}, "not finite"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tmp_path, extra, message):
    weights = {"a.lora_a": mx.ones((4, 2)), "a.lora_b": mx.ones((2, 4))}
    mx.save_safetensors(tmp_path / "adapters.safetensors", weights | extra)
    (tmp_path / "adapter_config.json").write_text('{"lora_parameters": {"scale": 2}}')
    with pytest.raises(InputError, match=message):
        read_adapter(tmp_path)

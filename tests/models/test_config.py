import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.memory.shape import ModelShape
from pmetal.models.companions import write_config
from pmetal.models.config import mlx_config
from pmetal.models.context import context_length
from pmetal.models.families import is_verified
from pmetal.models.files import read_config
from pmetal.models.hub import locate
from pmetal.models.loading import load_policy
from pmetal.models.packed import PackedModel
from tests import real_configs, tiny, tiny_vision
from tests.marks import slow
from tests.models import config_cases
from tests.models.config_cases import CASES, IDS, save_with_transformers_5, write_model
from tests.models.hub_server import serving

RECORDED = json.loads((Path(__file__).parents[1] / "oracles/configs.json").read_text())
REAL = [case for case in CASES if case.endswith("-real")]
SETTINGS = ModelSettings(model="tiny")


def load(folder):
    if not (folder / "preprocessor_config.json").exists():
        return load_policy(folder, SETTINGS)
    from pmetal.models.vision.loading import load_vision_policy
    from pmetal.models.vision.processors import load_processor

    return load_vision_policy(folder, SETTINGS, load_processor(folder, "tiny", 64))


def assert_recorded(logits, case):
    np.testing.assert_allclose(logits[: len(RECORDED[case])], RECORDED[case], atol=3e-4)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("case", [*(case for case in CASES if case not in REAL), *slow(REAL)])
def test_the_logits_are_those_of_transformers(tmp_path, case, version):
    family, changes = CASES[case]
    folder = write_model(tmp_path / "model", family, changes)
    if version == 5:
        save_with_transformers_5(folder)
    policy = load(folder)
    assert_recorded(config_cases.last_logits(policy), case)
    shape = ModelShape.read(folder, SETTINGS, vlm=family in tiny_vision.FAMILIES)
    assert shape.is_packed == isinstance(policy.network, PackedModel)
    translated = mlx_config(read_config(folder))
    assert mlx_config(translated) == translated


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    "case",
    [
        *("gemma2-window", "smollm3-window", "phi3-short", "phi3-long"),
        *("gemma4-real", "olmo3-real", "gpt_oss-real"),
    ],
)
def test_decoding_from_a_cache_gives_the_same_logits(tmp_path, case):
    model = load(write_model(tmp_path / "model", *CASES[case])).model
    cache = make_prompt_cache(model)
    for ids in (IDS[:20], IDS[20:34], *([token] for token in IDS[34:])):
        logits = model(mx.array([ids]), cache=cache)[0, -1]
    assert_recorded(logits, case)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("case", ["llama-llama3", "qwen2-defaults", "gemma3_text-linear"])
def test_a_config_that_mlx_lm_misreads_is_named_and_saved_in_both_spellings(tmp_path, caplog, case):
    folder = write_model(tmp_path / "model", *CASES[case])
    save_with_transformers_5(folder)
    load(folder)
    assert "mlx-lm alone would misread" in caplog.text and "rope_theta" in caplog.text
    caplog.clear()
    write_config(folder, read_config(folder), "float32")
    assert_recorded(load_model(folder)[0](mx.array([IDS]))[0, -1], case)
    load(folder)
    assert {"rope_parameters", "rope_theta"} <= read_config(folder).keys() and not caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_scaling": {"rope_type": "novel"}}, "novel"),
        ("olmo3", {"rope_scaling": {"type": "yarn", "factor": 2.0, "truncate": False}}, "truncate"),
        ("llama", {"num_hidden_layers": "two"}, "not valid"),
        ("qwen2", {"head_dim": 16}, "head_dim = 16"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping = null"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 64}}}, "per_layer_config"),
        # mlx-lm would take the bytes of Ministral 3's FP8 weights for integers.
        ("mistral3", {"quantization_config": {"quant_method": "fp8"}}, "fp8.* in bfloat16"),
        ("mistral3", {"sliding_window": 8}, "sliding_window = 8"),
        ("granite", {"head_dim": 16}, "head_dim = 16"),
        ("olmo3", {"rope_theta": 1e4}, "rope_theta"),
        ("olmo3", {"sliding_window": None}, "sliding_window = null"),
        ("lfm2", {"tie_embedding": False}, "tie_word_embeddings = false"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit = 10.0"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(family, changes, message):
    config = read_config(tiny.checkpoint(family))
    config.get("text_config", config).update(changes)
    with pytest.raises(InputError, match=message):
        mlx_config(config)


def test_a_config_is_refused_before_the_weights_are_downloaded(tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path) as hub:
        hub.add("owner/gelu", tiny.checkpoint(hidden_act="gelu"))
        with pytest.raises(InputError, match="owner/gelu has hidden_act"):
            locate("owner/gelu")
    assert "model.safetensors" not in hub.downloads


def test_an_unverified_family_gets_the_old_spelling_and_loses_no_rope_scaling(tmp_path):
    config = read_config(tiny.checkpoint("gemma2")) | {"model_type": "gemma", "rope_theta": None}
    config["rope_parameters"] = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5.0}
    assert mlx_config(config)["rope_theta"] == 5.0
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="linear RoPE scaling"):
        ModelShape.read(tmp_path, SETTINGS)


def test_mistral3_with_another_language_model_is_left_to_mlx_lm():
    config = read_config(tiny.checkpoint("mistral3"))
    config["text_config"] |= {"model_type": "mistral", "sliding_window": 8}
    assert not is_verified(mlx_config(config))


def test_one_set_of_rope_parameters_is_for_olmo_3s_full_layers():
    """As early releases of transformers 5 saved it."""
    config = read_config(tiny.checkpoint("olmo3"))
    flat = config | {"rope_scaling": None, "rope_theta": None}
    flat["rope_parameters"] = config["rope_scaling"] | {"rope_theta": config["rope_theta"]}
    assert mlx_config(flat) == mlx_config(config)


@pytest.mark.parametrize("name", real_configs.CONFIGS)
def test_a_real_config_is_verified_and_keeps_its_meaning(name):
    config = real_configs.CONFIGS[name]
    translated = mlx_config(config)
    assert is_verified(translated) and mlx_config(translated) == translated


def test_yarn_extends_the_context():
    config = read_config(tiny.checkpoint())
    assert context_length(config) == 8192
    config["rope_parameters"] = {"rope_type": "yarn", "factor": 4.0}
    assert context_length(config) == 4 * 8192


def test_mixed_quantisation_is_planned_at_its_size(tmp_path):
    def recipe(path, _):  # as mlx-lm's recipes do, it leaves the group size to MLX
        return {"bits": 6 if "down_proj" in path else 3, "group_size": None, "mode": "affine"}

    model, config = quantize_model(
        *load_model(tiny.checkpoint()), None, None, quant_predicate=recipe
    )
    save_model(tmp_path, model)
    save_config(config, tmp_path / "config.json")
    stored = sum(x.nbytes for x in mx.load(tmp_path / "model.safetensors").values())
    settings = ModelSettings(model="tiny", dtype="float32")
    assert ModelShape.read(tmp_path, settings).weight_bytes == stored


def test_a_length_that_already_includes_the_scaling_is_not_stretched_again():
    llama = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    for family, rope in (("llama", llama), ("gemma3_text", {"rope_type": "linear", "factor": 8})):
        config = {"model_type": family, "max_position_embeddings": 2**17, "rope_scaling": rope}
        assert context_length(config) == 2**17

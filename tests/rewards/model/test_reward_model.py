import json

import mlx.core as mx
import pytest
from transformers import AutoTokenizer

from pmetal.config.sections import RewardSettings
from pmetal.errors import InputError
from pmetal.models import hub
from pmetal.rewards.model import classifier
from pmetal.rewards.model.inputs import InputFormat
from pmetal.rewards.model.reward_model import reward_model_bytes
from tests.rewards.groups import group, scorer_of, scores
from tests.rewards.model.classifiers import COMPLETIONS, PROMPT, RECORDED, TOKENS, write_classifier

ORACLE = json.loads(RECORDED.read_text())


def tiny(folder, family, shapes=None, **config):
    recorded = ORACLE[family]
    shapes = {k: v for k, v in (recorded["shapes"] | (shapes or {})).items() if v}
    return write_classifier(folder / family, recorded["config"] | config, shapes)


def values(folder, template=None, texts=COMPLETIONS, prompt=PROMPT):
    return [verdict.value for verdict in classifier.load(folder, template, 2048)((prompt, texts))]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "bert", "distilbert"])
def test_a_ragged_batch_matches_transformers_single_rows(tmp_path, family):
    folder = tiny(tmp_path, family)
    assert values(folder) == pytest.approx(ORACLE[family]["default"], abs=1e-5)
    assert values(folder, "{completion}") == pytest.approx(ORACLE[family]["alone"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ORACLE if "/" in name])
def test_real_models_match_transformers(name):
    folder = hub.locate(name)
    assert values(folder) == pytest.approx(ORACLE[name]["default"], abs=1e-3)
    assert values(folder, "{completion}") == pytest.approx(ORACLE[name]["alone"], abs=1e-3)


def test_a_group_over_the_token_budget_takes_several_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(classifier, "BATCH_TOKENS", 1)
    found = values(tiny(tmp_path, "qwen3"), texts=COMPLETIONS * 2)
    assert found == pytest.approx(ORACLE["qwen3"]["default"] * 2, abs=1e-5)


def test_an_input_is_cut_to_the_models_positions(tmp_path):
    long, longer = values(tiny(tmp_path, "bert"), texts=["ab" * 100, "ab" * 200])
    assert long == pytest.approx(longer, abs=1e-5)


@pytest.mark.parametrize("head_too", [False, True])
def test_a_quantised_model_scores_as_its_dequantised_weights_do(tmp_path, head_too):
    quantisation = {"group_size": 64, "bits": 4}
    packed, plain = (
        tiny(tmp_path / "q", "qwen3", quantization=quantisation),
        tiny(tmp_path, "qwen3"),
    )
    weights = mx.load(str(plain / "model.safetensors"))
    small = dict(weights)
    for name, weight in weights.items():
        if weight.ndim == 2 and (head_too or name != "score.weight"):
            parts = mx.quantize(weight, **quantisation)
            names = (name.replace("weight", part) for part in ("weight", "scales", "biases"))
            small |= dict(zip(names, parts, strict=True))
            weights[name] = mx.dequantize(*parts, **quantisation)
    mx.eval(weights, small)
    mx.save_safetensors(str(packed / "model.safetensors"), small)
    mx.save_safetensors(str(plain / "model.safetensors"), weights)
    assert values(packed) == pytest.approx(values(plain), abs=1e-4)


def test_the_scorer_runs_it_in_a_process_and_weights_it(tmp_path):
    with scorer_of(reward_model=str(tiny(tmp_path, "qwen3")), reward_model_weight=0.5) as scorer:
        assert scorer.check([]) == []
        found = scores(scorer, group(*COMPLETIONS, prompt=PROMPT))
    expected = ORACLE["qwen3"]["default"]
    assert [score.terms["reward_model"] for score in found] == pytest.approx(expected, abs=1e-5)
    assert [2 * score.total for score in found] == pytest.approx(expected, abs=1e-5)


CHAT = [
    {"role": role, "content": text}
    for role, text in [("user", "one"), ("assistant", "two"), ("user", "three")]
]


@pytest.mark.parametrize(
    ("prompt", "template", "limit", "expected"),
    [
        ("abcdef", None, 27, "[CLS]<turn>user:def<end><turn>assistant:1234<end>"),
        ("abcdef", None, 22, "[CLS]<turn>user:<end><turn>assistant:12<end>"),
        (CHAT, None, 29, "[CLS]<turn>user:three<end><turn>assistant:1234<end>"),
        ("abcdef", "Q {prompt} A {completion}", 13, "[CLS]Q ef A 1234[SEP]"),
        ("{completion}", r"\frac{prompt}{completion}", 99, r"[CLS]\frac{completion}1234[SEP]"),
        ("abc", "[CLS]{completion}", 99, "[CLS]1234"),
    ],
)
def test_the_prompt_is_cut_before_the_answer(tmp_path, prompt, template, limit, expected):
    tokenizer = AutoTokenizer.from_pretrained(tiny(tmp_path, "llama"))
    ids = InputFormat(tokenizer, template, limit, pairs=False).encode(prompt, "1234").ids
    assert "".join(TOKENS[token] for token in ids) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM, which has no trained head"),
        ({"shapes": {"score.weight": None}}, "no trained head.*score.weight"),
        ({"shapes": {"score.weight": [5, 64]}}, "5 labels"),
        ({"model_type": "deberta", "architectures": ["DebertaX"]}, "DebertaX, which is not supp"),
    ],
)
def test_the_check_refuses_what_gives_no_reward(tmp_path, changes, message):
    folder = tiny(tmp_path, "qwen3", **changes)
    with scorer_of(reward_model=str(folder)) as scorer, pytest.raises(InputError, match=message):
        scorer.check([])


@pytest.mark.parametrize("template", ["{prompt}", "{question} {completion}"])
def test_a_template_with_the_wrong_fields_is_refused(template):
    with pytest.raises(InputError, match="--reward-model-template"):
        scorer_of(reward_model="a/b", reward_model_template=template)


def test_the_memory_plan_grows_with_the_weights(tmp_path):
    small = tiny(tmp_path / "a", "qwen3")
    large = tiny(tmp_path / "b", "qwen3", shapes={"more": [1000]})
    sizes = [reward_model_bytes(RewardSettings(reward_model=str(f))) for f in (small, large)]
    assert sizes[1] - sizes[0] == 4000
    assert reward_model_bytes(RewardSettings()) == 0

import io
import re

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.utils import load_model

from pmetal.models import loading
from pmetal.models.config import mlx_config
from pmetal.models.fallback import FallbackModel
from pmetal.models.lora import LoRAState
from pmetal.models.packed import PackedModel
from tests import tiny
from tests.emulator import pretend_mac
from tests.naive import tiny_policy


@pytest.mark.parametrize(("dtype", "quantise"), [("float32", False), ("auto", True)])
def test_the_gpu_never_waits_for_the_disk(monkeypatch, dtype, quantise):
    model, _ = load_model(tiny.checkpoint("qwen3", "bfloat16"), lazy=True)
    evaluate, evaluations = mx.eval, []

    def noting(*arrays):
        graph = io.StringIO()
        mx.export_to_dot(graph, *arrays)
        evaluations.append(set(re.findall(r'label ="(\w+)"', graph.getvalue())))
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", noting)
    loading.prepare_weights(model, dtype, model if quantise else None)
    assert {frozenset(steps) for steps in evaluations if "Load" in steps} == {frozenset({"Load"})}


@pytest.mark.parametrize(("factor", "is_accepted"), [(1.005, True), (1.25, False)])
def test_a_gpus_float32_rounding_is_not_taken_for_a_scaled_head(monkeypatch, factor, is_accepted):
    network, hidden = tiny_policy(lora=False).network, PackedModel.hidden
    monkeypatch.setattr(PackedModel, "hidden", lambda *arguments: factor * hidden(*arguments))
    with pretend_mac():
        assert loading._gives_the_models_logits(network) == is_accepted
    with mx.stream(mx.cpu):
        assert not loading._gives_the_models_logits(network)


def test_a_head_that_quantises_its_input_is_found():
    model, _ = load_model(tiny.checkpoint("llama", tie_word_embeddings=False))
    model.lm_head = nn.QQLinear(64, tiny.VOCAB_SIZE, 32, 8, "mxfp8").eval()
    assert PackedModel(model, LoRAState()).head.layer is model.lm_head


def test_a_loaded_model_that_is_unlike_its_small_copy_takes_the_fallback(caplog):
    model, config = load_model(tiny.checkpoint("llama", tie_word_embeddings=False))
    weight = model.lm_head.weight
    model.lm_head = nn.Sequential(lambda hidden: hidden @ weight.T)
    assert isinstance(loading._on_its_path(model, mlx_config(config)), FallbackModel)
    assert "with its real weights" in caplog.text

import io
import re

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from pmetal.models import loading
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

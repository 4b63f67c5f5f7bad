"""Decides how a model runs, by trying each path on a shrunken random copy of it.

A path is kept if it gives the model's own logits and gradient. The copy is built from the config
alone, so the memory plan gets the same answer as loading does.
"""

import functools
import json
from dataclasses import dataclass
from typing import Literal

import mlx.core as mx
import mlx.nn as nn

from pmetal.models.building import build_model
from pmetal.models.config import Config
from pmetal.models.corrections import correct_model
from pmetal.models.fallback import FallbackModel, regrouped
from pmetal.models.internals import NotPackableError
from pmetal.models.layout import Span
from pmetal.models.lora import LoRAState
from pmetal.models.pack import Pack
from pmetal.models.packed import PackedModel
from pmetal.models.policy import Policy
from pmetal.models.prefill import Past, Prefill
from pmetal.models.shrinking import WINDOW, Noise, random_copy
from pmetal.ops import cpu
from pmetal.records import Group, Problem, Prompt, Turn

Path = Literal["packed", "batched", "unbatched"]

NOT_TRIED = "a small copy of it does not run"
_TOLERANCE = 1e-3  # relative; rounding gives about 1e-5
_PROMPT = tuple(range(7, 7 + WINDOW + 1))
_SEQUENCES = ((*_PROMPT, 31, 8, 47, 23), (*_PROMPT, 53, 19, 9, 60))


@dataclass(frozen=True)
class Choice:
    path: Path
    reason: str | None = None  # why it is not packed


def choose_path(config: Config) -> Choice:
    """`config` is a result of `mlx_config`."""
    return _choose(json.dumps(config))


@functools.lru_cache(maxsize=64)
def _choose(serialised: str) -> Choice:
    config = json.loads(serialised)
    if "model_file" in config:
        return Choice("unbatched", "it brings its own code")
    mx.disable_compile()  # on a CPU, that would start a C++ compiler for each function
    try:
        with mx.stream(mx.cpu):
            return _try_paths(config)
    finally:
        mx.enable_compile()
        mx.clear_cache()


def _try_paths(config: Config) -> Choice:
    """A model's code can fail in any way on what it was not written for."""
    try:
        policy = _adapted_copy(config)
        expected = _own_results(policy)
    except Exception as error:
        return Choice("unbatched", f"{NOT_TRIED} ({_words(error)})")
    state = policy.network.lora_state
    try:
        _try_packed(Policy(PackedModel(policy.model, state)), expected)
    except NotPackableError as error:
        reason = str(error)
    except Exception:
        reason = "its code does not run on packed tokens"
    else:
        return Choice("packed")
    try:
        policy.set_weights(expected.weights)
        _try_batched(Policy(FallbackModel(policy.model, state, is_batched=True)), expected)
    except Exception:
        return Choice("unbatched", reason)
    return Choice("batched", reason)


@dataclass(frozen=True)
class _Results:
    weights: dict[str, mx.array]  # the adapter's
    logits: mx.array  # [sequences, length, vocab]
    gradient: mx.array


def _adapted_copy(config: Config) -> Policy:
    def build(small: Config) -> nn.Module:
        model = build_model(small)
        correct_model(model, small)
        return model

    policy, noise = Policy(FallbackModel(random_copy(config, build), LoRAState(), False)), Noise()
    policy.add_lora(rank=2, alpha=2, targets=None, seed=0)
    policy.set_weights({n: noise(x.shape, 0.5 * x.size**-0.25) for n, x in policy.weights.items()})
    return policy


def _own_results(policy: Policy) -> _Results:
    weights = policy.weights

    def loss(given: dict[str, mx.array]) -> tuple[mx.array, mx.array]:
        policy.set_weights(given)
        ids, start = mx.array(_SEQUENCES), len(_PROMPT)
        logits = policy.model(ids)
        return -nn.losses.cross_entropy(logits[:, start - 1 : -1], ids[:, start:]).sum(), logits

    with policy.training():
        (_, logits), gradient = mx.value_and_grad(loss)(weights)
    policy.set_weights(weights)
    results = _Results(weights, logits, _flat(gradient))
    mx.eval(results.logits, results.gradient)
    return results


def _try_packed(policy: Policy, expected: _Results) -> None:
    """The sequences share each pass, and are at different positions."""
    network, pasts = policy.network, [Past(), Past()]
    assert isinstance(network, PackedModel)
    for counts in ((7, 3), (1, 1)):
        spans, right = [], []
        for whole, logits, past, n in zip(_SEQUENCES, expected.logits, pasts, counts, strict=True):
            spans.append(Span(Prompt(whole, ""), past.length, n))
            right.append(logits[past.length : past.length + n])
        ids = [token for s in spans for token in s.prompt.ids[s.start : s.start + s.length]]
        layout, given = Prefill(spans, pasts), network.inputs(mx.array(ids), spans)
        if max(counts) == 1:
            network.projections.refresh()
        hidden = network.decode(given, layout.attend, layout.recur)
        _compare("logits", network.head(hidden), mx.concatenate(right))
    _compare("gradients", _gradient(policy, expected, recompute=True), expected.gradient)


def _try_batched(policy: Policy, expected: _Results) -> None:
    """One sequence decodes alone, another joins it, and then the first leaves."""
    network, positions = policy.network, [6, 2]
    assert isinstance(network, FallbackModel)
    prompts = [network.make_caches() for _ in _SEQUENCES]
    for ids, count, caches in zip(_SEQUENCES, positions, prompts, strict=True):
        policy.model(mx.array([ids[:count]]), cache=caches)
    batch: list[object] = []
    for staying, joining, running in (([], [0], [0]), ([0], [1], [0, 1]), ([1], [], [1])):
        batch = regrouped(batch, staying, [prompts[n] for n in joining])
        for _ in range(1 if 0 in running else 3):
            ids_now = mx.array([[_SEQUENCES[n][positions[n]]] for n in running])
            right = mx.stack([expected.logits[n][positions[n]] for n in running])
            _compare("logits", policy.model(ids_now, cache=batch)[:, 0], right)
            positions = [at + (n in running) for n, at in enumerate(positions)]
    _compare("gradients", _gradient(policy, expected, recompute=False), expected.gradient)


def _gradient(policy: Policy, expected: _Results, recompute: bool) -> mx.array:
    turns = [Turn(_PROMPT, ids[len(_PROMPT) :], ()) for ids in _SEQUENCES]
    pack = Pack([(Group(Problem(""), Prompt(_PROMPT, ""), ()), turns)])

    def loss(weights: dict[str, mx.array]) -> mx.array:
        policy.set_weights(weights)
        return policy.logprobs(pack, 1.0, differentiable=True, recompute=recompute)[0].sum()

    with policy.training():
        return _flat(cpu.value_and_grad(loss, expected.weights)[1])


def _compare(what: str, ours: mx.array, theirs: mx.array) -> None:
    if not mx.linalg.norm(ours - theirs) <= _TOLERANCE * mx.linalg.norm(theirs):
        raise NotPackableError(f"its {what} come out differently on packed tokens")


def _flat(gradient: dict[str, mx.array]) -> mx.array:
    return mx.concatenate([gradient[name].flatten() for name in sorted(gradient)])


def _words(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:120] or type(error).__name__

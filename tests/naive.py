"""Tiny policies, and slow but obvious reference implementations of the fast paths."""

import mlx.core as mx
import numpy as np

from pmetal.config.sections import ModelSettings
from pmetal.engine.engine import Engine
from pmetal.engine.fallback import FallbackRunner
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.scheduler import Budget
from pmetal.models.loading import load_policy
from pmetal.models.packed import PackedModel
from pmetal.records import Completion, Draw, Group, Problem, Prompt, Turn
from tests.tiny import checkpoint


def tiny_policy(
    family="qwen3", dtype="float32", bits=None, lora=True, seed=0, longest=None, **config
):
    """Loads a tiny model. With `lora` it has a random adapter, so that no gradient is zero."""
    folder = checkpoint(family, dtype, bits, seed, **config)
    policy = load_policy(folder, ModelSettings(model=str(folder), dtype=dtype), longest=longest)
    if lora:
        policy.add_lora(rank=4, alpha=8, targets=None, seed=0)
        random = np.random.default_rng(0)
        shapes = {name: x.shape for name, x in policy.weights.items()}
        policy.set_weights({n: mx.array(random.normal(0, 0.05, s)) for n, s in shapes.items()})
    return policy


def tiny_engine(policy, stop_ids=(), kv_bits=None, speculation=None, **budget):
    budget = Budget(**budget)
    if isinstance(policy.network, PackedModel):
        runner = ModelRunner(policy.network, kv_bits, budget.prefix_cache_bytes)
    else:
        runner = FallbackRunner(policy.network)
    return Engine(runner, stop_ids, budget, speculation)


def finish(engine, requests):
    """Submits the requests, runs the engine until it is idle, and returns their sequences."""
    seqs = [engine.submit(request) for request in requests]
    while engine.busy:
        engine.step()
    return seqs


def random_ids(length, seed):
    return tuple(np.random.default_rng([length, seed]).integers(0, 256, length).tolist())


def group_of(prompt_ids, *completions, number=0):
    """Builds a group. Each completion is given as its token ids, or as a list of turns."""
    turns = [c if isinstance(c, list) else [Turn(prompt_ids, c, ())] for c in completions]
    members = tuple(Completion(tuple(of_one), "") for of_one in turns)
    return Group(Problem(""), Prompt(prompt_ids, ""), members, Draw(number, number))


def naive_logprobs(model, turn, temperature=1.0):
    """Computes a turn's log-probs with one call of the whole model, with no KV cache."""
    logits = model(mx.array([turn.context + turn.ids]))[0, len(turn.context) - 1 : -1]
    logits = logits.astype(mx.float32) / temperature
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return mx.take_along_axis(logprobs, mx.array(turn.ids)[:, None], -1)[:, 0]


def relative_error(ours, expected):
    """Compares two dicts of arrays, treating each as one long vector."""
    assert ours.keys() == expected.keys()
    a, b = (
        mx.concatenate([tensors[name].astype(mx.float32).flatten() for name in sorted(tensors)])
        for tensors in (ours, expected)
    )
    return float(mx.linalg.norm(a - b) / mx.linalg.norm(b))

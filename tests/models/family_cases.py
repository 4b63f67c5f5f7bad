"""Tiny models with an adapter, whose log-probs and gradients are compared with transformers'.

A case is a family, how it is held, and any head sizes. A gradient is recorded as its product with
a random direction, for each of PEFT's tensors. tests/oracles/record_families.py records them.
"""

import mlx.core as mx
import numpy as np

from pmetal.config.sections import ModelSettings
from pmetal.export.peft import to_peft
from pmetal.models.adapter import Adapter
from pmetal.models.loading import load_policy
from pmetal.records import Prompt
from tests import tiny
from tests.export.trained_runs import JOINED_EXPERTS, noise
from tests.tiny_vision import pack_of

PROMPT = tuple((7 * n) % 250 for n in range(20))  # past every window and original context
COMPLETIONS = tuple(
    tuple((step * n + 3) % 250 for n in range(size)) for step, size in ((11, 12), (13, 5))
)
TOKEN_WEIGHTS = noise(
    "loss", sum(map(len, COMPLETIONS))
)  # the loss is their product with log-probs

# The real models' head sizes, which reach Metal's fused kernels. Gemma 4's global heads are twice.
_HEAD_SIZES = {
    64: ("granite", "lfm2", "gpt_oss"),
    128: ("smollm3", "phi4_mini", "mistral3", "olmo3"),
    256: ("qwen3_5", "gemma2_window", "gemma3_text", "gemma4"),
}
_LIKE_ANOTHER = ("qwen3_5_moe", "gemma3", "gemma4_text", "phi3", "ministral3", "lfm2_moe")
QUICK_CASES = [f"{f}-float32" for f in tiny.COMPARED_FAMILIES if f not in _LIKE_ANOTHER]
SLOW_CASES = [
    *(f"{family}-float32" for family in _LIKE_ANOTHER),
    *(f"{family}-float32+4bit" for family in tiny.COMPARED_FAMILIES),
    # On a CPU, MLX runs experts in bfloat16 only if they are quantised.
    *(f"{f}-bfloat16" + "+4bit" * (f in JOINED_EXPERTS) for f in tiny.COMPARED_FAMILIES),
    *(
        f"{family}-{held}-{size}"
        for size, families in _HEAD_SIZES.items()
        for family in families
        for held in ("float32", "bfloat16+4bit")
    ),
]


def checkpoint(case):
    family, held, *size = case.split("-")
    dtype, _, bits = held.partition("+")
    return tiny.checkpoint(family, dtype, 4 if bits else None, **_heads(family, *map(int, size)))


def adapted_policy(case):
    dtype = "bfloat16" if "bfloat16" in case else "float32"
    policy = load_policy(checkpoint(case), ModelSettings(model="tiny", dtype=dtype))
    policy.add_lora(rank=4, alpha=6, targets=None, seed=0)
    policy.set_weights(random_adapter(policy, "weights").weights)
    return policy


def random_adapter(policy, seed):
    """Its values are exact in bfloat16."""
    drawn = {
        name: mx.array(0.05 * noise(seed + name, w.shape)) for name, w in policy.weights.items()
    }
    rounded = {name: x.astype(mx.bfloat16).astype(mx.float32) for name, x in drawn.items()}
    return Adapter(rounded, policy.lora_scale)


def results(policy, config):
    """`config` decides the order of PEFT's tensors."""
    pack = pack_of([Prompt(PROMPT, "")], *COMPLETIONS)

    def loss(weights):
        with policy.with_weights(weights):
            logprobs, _ = policy.logprobs(pack, 1.0, differentiable=True)
        return (logprobs * mx.array(TOKEN_WEIGHTS)).sum()

    with policy.training():
        gradient = {n: g.astype(mx.float32) for n, g in mx.grad(loss)(policy.weights).items()}
    slopes, direction = (
        to_peft(adapter, config)[0]
        for adapter in (Adapter(gradient, 1.0), random_adapter(policy, "direction"))
    )
    logprobs, entropies = policy.logprobs(pack, 1.0)
    return {
        "logprobs": np.array(logprobs),
        "entropies": np.array(entropies),
        "slopes": np.array([(slopes[name] * direction[name]).sum() for name in sorted(direction)]),
    }


def _heads(family, size=None):
    if size is None:
        return {}
    if family == "gemma4":
        return {"head_dim": size, "global_head_dim": 2 * size}
    if family == "phi4_mini":
        factors = [1 + 0.1 * n for n in range(3 * size // 8)]
        rope = {"type": "longrope", "short_factor": factors, "long_factor": factors[::-1]}
        return {"hidden_size": 2 * size, "rope_scaling": rope}
    if family in ("granite", "olmo3", "lfm2"):  # two heads share the hidden size
        return {"hidden_size": 2 * size} | ({"block_dim": 2 * size} if family == "lfm2" else {})
    return {"head_dim": size}

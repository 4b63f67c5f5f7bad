"""What TRL and pmetal are both given. It is rebuilt from seeds, and needs only NumPy."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

LOSS_FIXTURE = Path(__file__).with_name("trl_loss.json")
UPDATE_FIXTURE = Path(__file__).with_name("trl_update.npz")

GROUP_SIZE = 4
MAX_TOKENS = 7
STOP = 1
REWARD_WEIGHTS = (1.0, 0.5)
# Two rewards a completion. The second group lacks terms, the third a whole score; the fourth ties.
REWARDS = [
    *[(1.0, 0.2), (0.0, 0.9), (0.0, -0.4), (1.0, 0.6)],
    *[(1.0, None), (None, 0.5), (0.0, 0.1), (2.5, 1.0)],
    *[(0.0, 0.3), (None, None), (1.0, 0.0), (0.25, 0.8)],
    *[(1.0, 1.0)] * 4,
]
LENGTHS = [3, 7, 1, 5, 7, 2, 6, 4, 5, 4, 7, 2, 6, 1, 3, 7]  # those at the limit are truncated
UNSCORED = REWARDS.index((None, None))

# Each preset in TRL's words, written from the papers and not derived from pmetal's table.
TRL_PRESETS = {
    "grpo": {"loss_type": "grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


@dataclass(frozen=True)
class Variant:
    beta: float = 0.0
    drift: float = 0.0  # the spread of the policy's log-probs about the old policy's
    sampler_gap: float = 0.0  # and of the sampler's
    mask_truncated: bool = False
    updates: int = 1


VARIANTS = {
    "on-policy": Variant(),
    "kl": Variant(beta=0.1),
    "off-policy": Variant(drift=2.0, updates=4),
    "barely-off-policy": Variant(drift=1e-3, updates=4),  # where GSPO clips some, and not all
    "off-policy-kl": Variant(beta=0.1, drift=2.0, updates=2),
    "sampler-gap": Variant(sampler_gap=1.0),
    "mask-truncated": Variant(mask_truncated=True),
    "everything": Variant(beta=0.1, drift=2.0, sampler_gap=1.0, mask_truncated=True, updates=4),
}


def normal(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).randn(*shape).astype(np.float32)


def tokens(name, length):
    return (2 + (1000 * np.abs(normal(name, length))).astype(int) % 250).tolist()


PROMPTS = [tokens(f"prompt {group}", length) for group, length in enumerate([5, 9, 2, 6])]
COMPLETIONS = [
    tokens(f"completion {row}", length)
    if length == MAX_TOKENS
    else [*tokens(f"completion {row}", length - 1), STOP]
    for row, length in enumerate(LENGTHS)
]


def logprobs(variant):
    """Each model's log-probs: [completions, MAX_TOKENS]."""
    shape = len(LENGTHS), MAX_TOKENS
    old = -6 - np.abs(normal("old", *shape))
    policy = old + variant.drift * normal("policy", *shape)
    return {
        "old": old,
        "policy": policy,
        "sampler": old + variant.sampler_gap * normal("sampler", *shape),
        "reference": policy + 0.5 * normal("reference", *shape),
    }


QWEN3 = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 288,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
TRAINING = {"temperature": 0.7, "learning_rate": 1e-3, "max_grad_norm": 0.1}
LORA_R, LORA_ALPHA = 2, 6
# A preset, and how it is run. Every completion has a score here: see docs/algorithms.md.
UPDATES = {"grpo": Variant(beta=0.1), "dapo": Variant(updates=2)}
UPDATE_REWARDS = [1.0, 0.0, 0.25, 1.0] + [0.5] * 4 + [0.0, 2.0, 1.0, 0.0, 0.1, 0.9, 0.3, 0.3]


def weight(name, shape):
    """A weight by its name on the Hub. An adapter's end in lora_A or lora_B, in PEFT's shapes."""
    if len(shape) == 1:
        return 1 + 0.1 * normal(name, *shape)
    return normal(name, *shape) * (0.02 if name.endswith("lora_B") else shape[-1] ** -0.5)

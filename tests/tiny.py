"""Tiny random checkpoints of the real architectures, in the Hub's layout, with no download.

A byte's token id is its value. 256 is the one merge, a blank line; the added tokens follow.
The folders are shared by all tests of a process: copy one before you change it.
On a CPU, MLX runs an unquantised mixture of experts in float32 only.
"""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

# isort: split
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from pmetal.models.loading import build_model
from tests.tiny_templates import DIALECTS

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "qwen3_5")
PLAIN_FAMILY = "gemma2"  # soft-capped logits: it takes the unbatched path
VOCAB_SIZE = 288  # beyond the tokenizer, as Qwen's is

_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
_GEMMA = {"query_pre_attn_scalar": 32, "hidden_activation": "gelu_pytorch_tanh"}
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {}),
    # Qwen2 has no setting for the head's size: it is 64 / 2 here.
    "qwen2": ("Qwen2ForCausalLM", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "mistral": ("MistralForCausalLM", {}),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layer_interval": 2}),
    "phi3": ("Phi3ForCausalLM", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "norm_topk_prob": True,
            "tie_word_embeddings": False,
        },
    ),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        _GEMMA | {"sliding_window": 8, "sliding_window_pattern": 2, "rope_local_base_freq": 1000.0},
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 3.0},
    ),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {
            "full_attention_interval": 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_conv_kernel_dim": 4,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000.0,
                "partial_rotary_factor": 0.25,
                "mrope_section": [2, 1, 1],
                "mrope_interleaved": True,
            },
        },
    ),
}


def checkpoint(family="qwen3", dtype="float32", bits=None, seed=0, **config_overrides) -> Path:
    """A model folder. With `bits`, the same weights as `mlx_lm.convert -q` would leave them."""
    return _checkpoint(family, dtype, bits, seed, json.dumps(config_overrides, sort_keys=True))


def write_tokenizer(folder, family="qwen3", *, template=True, extra_tokens=()) -> dict[str, int]:
    """Returns the added tokens' ids. `extra_tokens` are further control tokens, as for images."""
    dialect = DIALECTS.get(family, DIALECTS["llama"])
    symbols = _byte_symbols()
    newline = symbols[ord("\n")]
    vocabulary = {symbol: byte for byte, symbol in enumerate(symbols)} | {newline * 2: 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(newline, newline)]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(dialect.control))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in dialect.tags])
    tokenizer.add_special_tokens(list(extra_tokens))
    ids = {t: tokenizer.token_to_id(t) for t in (*dialect.control, *dialect.tags, *extra_tokens)}
    if bos := dialect.bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, ids[bos])]
        )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": dialect.bos,
        "eos_token": dialect.eos,
        "pad_token": dialect.pad,
        "model_max_length": 8192,
        "clean_up_tokenization_spaces": False,
    }
    if template:
        config["chat_template"] = dialect.template
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return ids


@cache
def _root():
    root = Path(tempfile.mkdtemp(prefix="pmetal-tiny-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@cache
def _checkpoint(family, dtype, bits, seed, overrides):
    folder = Path(tempfile.mkdtemp(prefix=f"{family}-", dir=_root()))
    dialect = DIALECTS.get(family, DIALECTS["llama"])
    ids = write_tokenizer(folder, family)
    tokens = {"bos_token_id": ids.get(dialect.bos), "pad_token_id": ids[dialect.pad]}
    stops = {"eos_token_id": [ids[dialect.eos], ids[dialect.second_eos]]}
    (folder / "generation_config.json").write_text(json.dumps(tokens | stops))

    architecture, particular = _ARCHITECTURES[family]
    config = _SHAPE | particular | tokens | {"eos_token_id": ids[dialect.eos]}
    config |= json.loads(overrides)
    if family == "qwen3_5":
        config = {
            "text_config": config | {"model_type": "qwen3_5_text", "dtype": dtype},
            "tie_word_embeddings": config["tie_word_embeddings"],
        }
    config |= {"model_type": family, "architectures": [architecture], "torch_dtype": dtype}

    model = build_model(config)
    weights = _random_weights(model, config, np.random.default_rng(seed))
    weights = {name: mx.array(w).astype(getattr(mx, dtype)) for name, w in weights.items()}
    if bits:
        from mlx_lm.utils import quantize_model

        weights = model.sanitize(weights) if hasattr(model, "sanitize") else weights
        model.load_weights(list(weights.items()))
        with mx.stream(mx.cpu):  # recorded results assume its rounding
            model, config = quantize_model(model, config, 64, bits)
        weights = dict(tree_flatten(model.parameters()))
    metadata = {"format": "mlx" if bits else "pt"}
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _random_weights(model, config, generator):
    family, weights = config["model_type"], {}
    for name, parameter in tree_flatten(model.parameters()):
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        name = name.replace("language_model.model.", "model.language_model.")
        name = name.removeprefix("language_model.")
        value = generator.standard_normal(parameter.shape, dtype=np.float32)
        if "conv1d" in name:
            value = 0.5 * value.swapaxes(1, 2)
        elif value.ndim == 1:
            # These families store a norm's weight as its distance from 1.
            offset = family.startswith("gemma") or family == "qwen3_5"
            centred_on_one = "linear_attn.norm" in name or ("norm" in name and not offset)
            value = 0.1 * value + float(centred_on_one) - 2.0 * ("A_log" in name)
        elif "embed_tokens" in name:
            value *= 0.02 if family.startswith("gemma") else 0.1  # Gemma scales them up by 8
        else:
            value *= value.shape[-1] ** -0.5
        if "switch_mlp" in name:
            for expert, part in enumerate(value):
                weights[name.replace("switch_mlp", f"experts.{expert}")] = part
        else:
            weights[name] = np.ascontiguousarray(value)
    return weights


def _byte_symbols():
    """GPT-2's alphabet: a printable byte stands for itself, and the rest follow from 256."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]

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
from mlx.utils import tree_flatten
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.tiny_configs import VOCAB_SIZE as VOCAB_SIZE
from tests.tiny_configs import config_of, model_type
from tests.tiny_templates import DIALECTS
from tests.tiny_weights import random_weights

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "qwen3_5")
PLAIN_FAMILY = "granitemoehybrid"  # its Mamba layers take the fallback path
# One of each shape that is compared with transformers' logits and gradients. Three are no model
# type: `gemma2_window`, `gemma4_moe` (26B-A4B's shape, where `gemma4` has E2B's) and `phi4_mini`.
COMPARED_FAMILIES = (
    *("qwen3_5", "qwen3_5_moe", "gemma2_window", "gemma3", "gemma3_text"),
    *("gemma4", "gemma4_text", "gemma4_moe", "smollm3", "phi3", "phi4_mini"),
    *("ministral3", "mistral3", "granite", "olmo3", "lfm2", "lfm2_moe", "gpt_oss"),
)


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
    dialect = DIALECTS.get(model_type(family), DIALECTS["llama"])
    ids = write_tokenizer(folder, model_type(family))
    tokens = {"bos_token_id": ids.get(dialect.bos), "pad_token_id": ids[dialect.pad]}
    stops = {"eos_token_id": [ids[dialect.eos], ids[dialect.second_eos]]}
    (folder / "generation_config.json").write_text(json.dumps(tokens | stops))

    tokens["eos_token_id"] = ids[dialect.eos]
    config = config_of(family, dtype, tokens | json.loads(overrides))
    _save(folder, config, random_weights(config, getattr(mx, dtype), seed), "pt")
    if bits:
        from mlx_lm.utils import load_model, quantize_model

        model, loaded = load_model(folder)
        config |= {key: loaded[key] for key in ("quantization",) if key in loaded}
        with mx.stream(mx.cpu):  # recorded results assume its rounding
            model, config = quantize_model(model, config, 64, bits)
        _save(folder, config, dict(tree_flatten(model.parameters())), "mlx")
    return folder


def _save(folder, config, weights, format):
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": format})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _byte_symbols():
    """GPT-2's alphabet: a printable byte stands for itself, and the rest follow from 256."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]

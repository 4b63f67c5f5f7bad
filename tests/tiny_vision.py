"""Tiny random vision checkpoints in the Hub's layout, and images to show them.

The folders are shared by all tests of a process: copy one before you change it.
"""

import atexit
import copy
import importlib
import io
import json
import shutil
import tempfile
import zlib
from functools import cache
from pathlib import Path

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

# isort: split
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from PIL import Image

from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import InputSettings
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.pack import Pack
from pmetal.records import Group, Problem, Turn
from tests.tiny import VOCAB_SIZE, write_tokenizer

QWEN_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
FAMILIES = (*QWEN_FAMILIES, "idefics3", "smolvlm")

_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_IDEFICS_TOKENS = ("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>")
_QWEN_PARTS = (
    "{% for p in parts %}{{ '<|vision_start|><|image_pad|><|vision_end|>' "
    "if p.type == 'image' else p.text or '' }}{% endfor %}"
)
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% set parts = m.content %}" + _QWEN_PARTS + "{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
PARTS_TEMPLATE = "{% set parts = messages %}" + _QWEN_PARTS  # a base model's, with no roles
_IDEFICS_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text or '' }}{% endfor %}"
    "{{ '<end_of_utterance>\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
_TEXT = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,  # low, so that a small grid turns the height's and width's frequencies
}
_PATCHES = {"spatial_merge_size": 2, "temporal_patch_size": 2, "depth": 2, "num_heads": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 64}
_COLOURS = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}


def picture(size, seed=0) -> bytes:
    """A PNG of smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    Image.fromarray(coarse).resize(size).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def mixed_problems():
    """Two sizes of picture, a row with none, and a row with two among its words."""
    wide, small, tall = picture((100, 70), 1), picture((40, 60), 2), picture((40, 100), 3)
    image, words = {"type": "image"}, lambda text: {"type": "text", "text": text}
    pair = [{"role": "user", "content": [words("Is"), image, words("like"), image, words("?")]}]
    return [
        Problem("What is it?", images=(wide,)),
        Problem("Say hello."),
        Problem("And this one?", images=(small,)),
        Problem(pair, images=(tall, wide)),
    ]


def model_files(family, **settings):
    settings = {"model": str(checkpoint(family)), "vlm": True} | settings
    return ModelFiles.find(InputSettings(**settings))


def change_adapter(policy):
    """Adds an adapter that already changes the model, so that no gradient is zero."""
    policy.add_lora(rank=4, alpha=8, targets=None, seed=0)
    random = np.random.default_rng(0)
    shapes = {name: x.shape for name, x in policy.weights.items()}
    policy.set_weights({n: mx.array(random.normal(0, 0.05, s)) for n, s in shapes.items()})
    return policy


def save_adapter(folder, policy, base):
    adapter = Adapter(policy.weights, policy.lora_scale)
    write_adapter(folder, adapter, str(base), len(policy.network.blocks))


def pack_of(prompts, *completions):
    """Each prompt with each completion."""
    groups = (Group(Problem(""), prompt, ()) for prompt in prompts)
    return Pack([(g, [Turn(g.prompt.ids, ids, ()) for ids in completions]) for g in groups])


@cache
def checkpoint(family="qwen2_vl", dtype="float32") -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"pmetal-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    is_qwen = family in QWEN_FAMILIES
    # The tokenizer's own template is for text alone, as some of Qwen's are.
    extra = tuple(_QWEN_TOKENS.values()) if is_qwen else _IDEFICS_TOKENS
    ids = write_tokenizer(folder, "qwen2", extra_tokens=extra)
    config, preprocessor = (_qwen if is_qwen else _idefics)(family, ids)
    tokens = {"eos_token_id": ids["<|im_end|>"], "pad_token_id": ids["<|endoftext|>"]}
    config |= tokens | {"model_type": family, "torch_dtype": dtype, "bos_token_id": None}
    files = {
        "config.json": config,
        "preprocessor_config.json": preprocessor | _COLOURS,
        "chat_template.json": {"chat_template": _QWEN_TEMPLATE if is_qwen else _IDEFICS_TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    weights = {n: mx.array(w).astype(getattr(mx, dtype)) for n, w in _weights(family, config)}
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    return folder


def _qwen(family, ids):
    patch = 16 if family == "qwen3_vl" else 14
    tower = _PATCHES | _TOWER | {"model_type": family, "patch_size": patch, "out_hidden_size": 64}
    text = _TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    text["tie_word_embeddings"] = family != "qwen2_5_vl"
    if family == "qwen2_vl":
        tower |= {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}
    elif family == "qwen2_5_vl":
        tower |= {"window_size": 56, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
        rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
        text |= {"model_type": "qwen3_vl_text", "head_dim": 32, "rope_scaling": rope}
        text = {"text_config": text, "tie_word_embeddings": True}
    config = text | {"vision_config": tower} | {key: ids[t] for key, t in _QWEN_TOKENS.items()}
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 56 * 56, "longest_edge": 1024 * 1024},
        **{"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2},
    }
    return config, preprocessor


def _idefics(family, ids):
    tower = _TOWER | {"model_type": f"{family}_vision", "patch_size": 16, "image_size": 64}
    config = {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": tower | {"num_hidden_layers": 2, "num_attention_heads": 2},
        **{"image_token_id": ids["<image>"], "scale_factor": 2, "tie_word_embeddings": False},
    }
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        **{"max_image_size": {"longest_edge": 64}, "size": {"longest_edge": 256}},
        "do_image_splitting": True,
    }
    return config, preprocessor


def _weights(family, config):
    from mlx_vlm.utils import update_module_configs

    module, config = importlib.import_module(f"mlx_vlm.models.{family}"), copy.deepcopy(config)
    shape = module.ModelConfig.from_dict(config)
    model = module.Model(update_module_configs(shape, module, config, ["text", "vision"]))
    prefixes = {"language_model.lm_head": "lm_head"} | {
        "qwen2_vl": {"language_model.": "", "vision_tower": "visual"},
        "qwen2_5_vl": {"language_model.": "", "vision_tower": "visual"},
        "qwen3_vl": {
            "language_model.model": "model.language_model",
            "vision_tower": "model.visual",
        },
    }.get(family, {"language_model": "model.text_model", "": "model."})
    for name, parameter in tree_flatten(model.parameters()):
        prefix = next(prefix for prefix in prefixes if name.startswith(prefix))
        name = prefixes[prefix] + name.removeprefix(prefix)
        random = np.random.default_rng(zlib.crc32(name.encode()))
        value = random.standard_normal(parameter.shape, dtype=np.float32)
        if value.ndim == 1:
            value = 0.1 * value + float(name.endswith("weight"))
        else:
            value *= value[0].size ** -0.5
        yield name, np.ascontiguousarray(np.moveaxis(value, -1, 1) if value.ndim > 2 else value)

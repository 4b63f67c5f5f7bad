"""Run folders with a seeded adapter in place of a trained one, and a digest of their exports."""

import hashlib
import json
import shutil
import zlib
from pathlib import Path

import mlx.core as mx
import numpy as np
from safetensors.numpy import load_file, save_file

from pmetal.config.sections import ModelSettings
from pmetal.export.export import export_run
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.adapter_import import read_adapter
from pmetal.models.loading import load_policy
from pmetal.models.record import fingerprint, record_of, write_record
from tests import tiny

IDS = list(b"Twelve times 31")  # longer than the sliding window
KEPT_LOGITS = 12
FAMILIES = (*tiny.FAMILIES, "gemma2")
OTHER_FAMILIES = tuple(family for family in tiny.COMPARED_FAMILIES if family not in FAMILIES)
JOINED_EXPERTS = ("qwen3_5_moe", "gemma4_moe", "lfm2_moe", "gpt_oss")
# The family, how the base was held in training, the format, and any --lora-targets.
CASES = [
    *(f"{family}-float-{format}" for family in FAMILIES for format in ("peft", "hf")),
    *(f"{f}-{b}-hf" for f in ("gemma3_text", "qwen3_moe", "qwen3_5") for b in ("4bit", "qlora")),
    *("gpt_oss-float-peft", "gpt_oss-float-hf", "gemma4_moe-4bit-hf"),
]
SLOW_CASES = [
    case
    for case in (
        *(f"{f}-{way}" for f in OTHER_FAMILIES for way in ("float-peft", "float-hf", "4bit-hf")),
        *(f"{family}-qlora-hf" for family in (*JOINED_EXPERTS, "gemma4", "mistral3", "lfm2")),
        *(
            f"{family}-float-{format}-{targets}"
            for family in ("gemma4_moe", "gpt_oss")
            for format in ("peft", "hf")
            for targets in ("up_proj", "down_proj")
        ),
    )
    if case not in CASES
]


def export_case(case, run, output):
    """Returns the trained model's last logits."""
    family, base, format, *targets = case.split("-")
    logits = make_run(run, family, base, targets=",".join(targets))
    export_run(run, format, output)
    return logits


def make_run(folder, family="qwen3", base="float", size=0.05, targets=None, **settings):
    """Writes an adapter and its record, and returns the adapted model's last logits."""
    dtype = "bfloat16" if base == "qlora" else "float32"
    source = tiny.checkpoint(family, dtype, bits=4 if base == "4bit" else None)
    policy = load_policy(source, ModelSettings(model="tiny", dtype="float32"), base == "qlora")
    policy.add_lora(rank=4, alpha=6, targets=targets, seed=0)
    shapes = {name: weight.shape for name, weight in policy.weights.items()}
    policy.set_weights({name: mx.array(size * noise(name, s)) for name, s in shapes.items()})
    write_adapter(folder, Adapter(policy.weights, policy.lora_scale), str(source), 2)
    settings = {
        "model": str(source),
        "train_mode": "qlora" if base == "qlora" else "lora",
    } | settings
    write_record(folder, record_of(settings, model_fingerprint=fingerprint(source)))
    return logits_of(policy.model)


def make_peft_adapter(folder, **options):
    """In PEFT's own form, with rsLoRA, and a rank and an alpha that vary by layer."""
    ranks = {
        "0.self_attn.q_proj": 4,
        "1.self_attn.q_proj": 2,
        "0.mlp.up_proj": 8,
        "1.mlp.up_proj": 8,
    }
    shapes = {}
    for layer, rank in ranks.items():
        name = f"base_model.model.model.layers.{layer}"
        shapes |= {f"{name}.lora_A.weight": (rank, 64), f"{name}.lora_B.weight": (128, rank)}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": str(tiny.checkpoint()),
        "target_modules": ["q_proj", "up_proj"],
        "r": 4,
        "lora_alpha": 6,
        "use_rslora": True,
        "rank_pattern": {"up_proj": 8, "layers.1.self_attn.q_proj": 2},
        "alpha_pattern": {"0.mlp.up_proj": 3, "proj": 99},  # a pattern is of whole names
    }
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: 0.05 * noise(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    return folder


def make_peft_experts(folder, family):
    """As PEFT trains it: one A for the gate and the up projection, and short names as targets."""
    make_run(folder.with_name(f"{folder.name}-run"), family)
    export_run(folder.with_name(f"{folder.name}-run"), "peft", folder)
    shutil.rmtree(folder.with_name(f"{folder.name}-run"))
    shapes = {name: t.shape for name, t in load_file(folder / "adapter_model.safetensors").items()}
    tensors = {name: 0.05 * noise(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    short = {".".join(path.split(".")[-2:]) for path in config["target_parameters"]}
    config |= {"target_parameters": sorted(short), "rank_pattern": {"gate_up_proj": 8}}
    config["alpha_pattern"] = {"experts.down_proj": 9, "router.weight": 2}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def logits_with(adapter_folder, family="qwen3"):
    policy = load_policy(tiny.checkpoint(family), ModelSettings(model="tiny"))
    policy.load_adapter(read_adapter(adapter_folder).renamed_for(policy.model))
    return logits_of(policy.model)


def recorded(case):
    return json.loads((Path(__file__).parents[1] / "oracles/exports.json").read_text())[case]


def logits_of(model):
    return np.array(model(mx.array([IDS]))[0, -1])


def noise(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def digest(folder):
    """A hash of the names, shapes and config, and a sum that moves with any value."""
    (weights,) = folder.glob("*.safetensors")
    tensors = load_file(weights)
    name = "adapter_config.json" if "adapter" in weights.name else "config.json"
    config = json.loads((folder / name).read_text(), object_hook=_without_token_ids)
    config |= {"base_model_name_or_path": None}
    form = json.dumps([config, {n: t.shape for n, t in tensors.items()}], sort_keys=True)
    total = sum(float(np.vdot(t.astype(float), noise(n, t.shape))) for n, t in tensors.items())
    return {"form": hashlib.sha256(form.encode()).hexdigest()[:16], "values": round(total, 4)}


def _without_token_ids(config):
    return {key: value for key, value in config.items() if not key.endswith("token_id")}

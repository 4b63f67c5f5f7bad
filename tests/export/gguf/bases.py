"""Tiny base models whose tokenizers have the pipelines of real ones, and runs on them."""

import json
import shutil

import mlx.core as mx
import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pmetal.config.sections import ModelSettings
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.loading import load_policy
from pmetal.models.record import record_of, write_record
from tests import tiny
from tests.export.trained_runs import noise
from tests.tiny_templates import DIALECTS

AWKWARD = (
    "In 2024, 1234567 + 89 = 1234656; 3.14159 and  42   7x",
    "line one\nline two\n\n\nthree \n \n\ttab\r\nend/\n/path/to",
    "def f(x):\n    if x:\n        return  x   \n",
    "I'LL say it's we've DON'T McDonald's camelCaseWord HTTPServer",
    "Привет, мир! 你好，世界。こんにちは नमस्ते दुनिया สวัสดี مرحبا café",
    "🙂 👩‍👩‍👧 ½ ² ① \\boxed{-1/2} $$ ...!!! <b>",
    "  two spaces lead, and one ends ",
)
TURNS = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "It is 42."},
    {"role": "user", "content": AWKWARD[0]},
]
# As in the tokenizer.json of each family.
SPLITS = {
    "llama3": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen3_5": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
BYTE_LEVEL = ("gpt2", "smollm", "llama3", "llama3_merged", "qwen2", "qwen3_5", "tekken")
SENTENCEPIECE = ("gemma", "mistral", "llama2")
# These families' tiny templates use more of Jinja than the real ones, or llama.cpp, do.
_TEMPLATES = {
    "qwen3_5": "{%- set opens = true %}" + DIALECTS["qwen3"].template,
    "gemma4": "{{ bos_token }}{{ '<|think|>' if enable_thinking else '' }}{% for m in messages %}"
    "{{ '<|turn>' + m.role + '\\n' + m.content + '<turn|>\\n' }}{% endfor %}"
    "{{ '<|turn>assistant\\n' if add_generation_prompt else '' }}",
}
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def base_model(folder, family="qwen3", **config):
    """A copy of a tiny checkpoint, whose tokenizer splits text as Qwen's does."""
    _copy(folder, family, **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = _pre_tokenizer("qwen2")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def with_tokenizer(folder, kind, family="llama", **config):
    """A tiny checkpoint whose tokenizer has many merges, so that each wrong split shows."""
    _copy(folder, family, vocab_size=1024, vocab_size_per_layer_input=1024, **config)
    old = Tokenizer.from_file(str(folder / "tokenizer.json"))
    new = _sentencepiece(kind) if kind in SENTENCEPIECE else _byte_level(kind)
    new.add_tokens(list(old.get_added_tokens_decoder().values()))
    moved = {n: new.token_to_id(t.content) for n, t in old.get_added_tokens_decoder().items()}
    spec = json.loads(new.to_str())
    spec["post_processor"] = json.loads(old.to_str())["post_processor"]
    for special in (spec["post_processor"] or {"special_tokens": {}})["special_tokens"].values():
        special["ids"] = [moved[n] for n in special["ids"]]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    edit(folder / "generation_config.json", eos_token_id=[moved[n] for n in stops])
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["eos_token_id"] = moved[stops[0]]
    edit(folder / "config.json", **config)
    return folder


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def make_run(folder, base, size=0.05, **settings):
    """Writes a seeded adapter and its record. Returns a function from ids to the next log-probs."""
    qlora = settings.get("train_mode") == "qlora"
    policy = load_policy(base, ModelSettings(model="tiny", dtype="float32"), qlora)
    policy.add_lora(rank=4, alpha=6, targets=None, seed=0)
    policy.set_weights({n: mx.array(size * noise(n, w.shape)) for n, w in policy.weights.items()})
    write_adapter(folder, Adapter(policy.weights, policy.lora_scale), str(base), 2)
    write_record(folder, record_of({"model": str(base), "train_mode": "lora"} | settings))
    return lambda ids: next_logprobs(policy.model, ids)


def next_logprobs(model, ids):
    logits = model(mx.array([list(ids)]))[0, -1].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits))


def _copy(folder, family, **config):
    shutil.copytree(tiny.checkpoint(family, **config), folder)
    for prefix, template in _TEMPLATES.items():
        if family.startswith(prefix):
            edit(folder / "tokenizer_config.json", chat_template=template)


def _pre_tokenizer(kind):
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind == "gpt2":
        return gpt2
    if kind == "smollm":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2])
    split = pre_tokenizers.Split(Regex(SPLITS[kind.removesuffix("_merged")]), "isolated")
    return pre_tokenizers.Sequence([split, _BYTES])


def _byte_level(kind):
    """The merges are learnt from unsplit text. "▒" is a token that no merge makes."""
    learnt = _learn(_BYTES, pre_tokenizers.ByteLevel.alphabet())
    vocabulary = learnt["vocab"] | {_BYTES.pre_tokenize_str("▒")[0][0]: len(learnt["vocab"])}
    whole_words = kind in ("llama3", "tekken")
    merges = list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    tokenizer.pre_tokenizer, tokenizer.decoder = _pre_tokenizer(kind), decoders.ByteLevel()
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(kind):
    """As transformers converts one: any two halves of a token merge, in the tokens' order."""
    lines = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    marks = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    learnt = _learn(pre_tokenizers.Sequence([lines, marks]), ["▁", "\n"])["vocab"]
    pieces = [*sorted(learnt, key=learnt.get), *(f"<0x{byte:02X}>" for byte in range(256))]
    pairs = ((piece[:n], piece[n:]) for piece in pieces for n in range(1, len(piece)))
    merges = [(left, right) for left, right in pairs if left in learnt and right in learnt]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    mark = normalizers.Replace(" ", "▁")
    if kind == "gemma":
        tokenizer.normalizer = mark
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif kind == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark])
    unmark = decoders.Replace("▁", " ")
    tokenizer.decoder = decoders.Sequence([unmark, decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _learn(pre_tokenizer, alphabet):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options = {"initial_alphabet": alphabet, "max_token_length": 8, "show_progress": False}
    tokenizer.train_from_iterator(AWKWARD, trainers.BpeTrainer(vocab_size=700, **options))
    return json.loads(tokenizer.to_str())["model"]

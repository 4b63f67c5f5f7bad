"""Writes a tokenizer in GGUF's keys, and refuses one that llama.cpp would run differently.

GGUF has no place for a tokenizer's pipeline, only for the name of one that llama.cpp has built in.
The name is chosen from the pipeline that transformers ran in training.

Some differences remain. llama.cpp reads a control token that a user types as that token, and does
not compose accents that are typed apart from their letters. With Mistral's Tekken tokenizer,
version 9222 splits words at combining marks. With Mistral's older one, text outside a chat gets no
leading space.
"""

import json
import logging
import re
from collections.abc import Callable
from typing import Any

from gguf import GGUFWriter, TokenType

from pmetal.export.gguf import refusal
from pmetal.models.chat import Chat
from pmetal.records import Prompt

logger = logging.getLogger(__name__)

_SPACE = "▁"  # as SentencePiece writes it
_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_WORD}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_MARKED_WORD, _UNMARKED_SIGNS = rf"{_LEAD}[\p{{L}}\p{{M}}]+", r" ?[^\s\p{L}\p{M}\p{N}]+"
_QWEN3_5 = rf"{_CONTRACTION}|{_MARKED_WORD}|\p{{N}}|{_UNMARKED_SIGNS}[\r\n]*|{_BLANKS}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
# llama.cpp's name for byte-level BPE, by its steps and by whether it has `ignore_merges`.
_PRE_TOKENIZERS = {
    (("GPT-2's split",), False): "gpt-2",
    (("digits", "GPT-2's split"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_QWEN3_5, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
}
_GEMMA4_CALL_MARK = re.compile(r'<\|?tool_(call|response)\|?>|<\|"\|>')


def write_tokenizer(writer: GGUFWriter, chat: Chat, size: int, sample: Prompt) -> None:
    """`size` is the model's number of embeddings. `sample` is a prompt as it was in training."""
    backend = getattr(chat.tokenizer, "backend_tokenizer", None)
    spec = json.loads(backend.to_str()) if backend else {"model": {"type": "Python code"}}
    model = spec["model"]
    if model["type"] != "BPE":
        raise refusal(f"the tokenizer is {model['type']}, and not BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise refusal(f"llama.cpp would not follow the tokenizer's {key}")
    tokens, types = _tokens(spec, size, chat)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if model["byte_fallback"]:
        _write_sentencepiece(writer, spec, tokens, chat, sample)
    else:
        _write_byte_level(writer, spec, chat, sample)
    _write_special_ids(writer, chat)


def adds_bos(chat: Chat) -> bool:
    return bool(chat.vocabulary.with_one_bos([]))


def _tokens(spec: dict[str, Any], size: int, chat: Chat) -> tuple[list[str], list[TokenType]]:
    found = {number: (text, TokenType.NORMAL) for text, number in spec["model"]["vocab"].items()}
    if has_bytes := spec["model"]["byte_fallback"]:
        for text in (f"<0x{byte:02X}>" for byte in range(256)):
            if text not in spec["model"]["vocab"]:
                raise refusal(f"the tokenizer has no token {text} to fall back on")
            found[spec["model"]["vocab"][text]] = (text, TokenType.BYTE)
    for added in spec["added_tokens"]:
        text, number = added["content"], added["id"]
        # llama.cpp hides control tokens from its own parser of thinking and tool calls.
        is_parsed = text in chat.marks.tokens or _GEMMA4_CALL_MARK.fullmatch(text)
        if added["special"] and not is_parsed:
            found[number] = (text, TokenType.CONTROL)
        elif not (has_bytes and number in found and _SPACE in text):  # Gemma's runs of spaces merge
            found[number] = (text, TokenType.USER_DEFINED)
    rows = [found.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _write_byte_level(writer: GGUFWriter, spec: dict[str, Any], chat: Chat, sample: Prompt) -> None:
    # llama.cpp composes no accents, but text is nearly always typed that way.
    steps = tuple(step for step in _steps(spec) if step != "NFC")
    if not (name := _PRE_TOKENIZERS.get((steps, spec["model"]["ignore_merges"]))):
        raise refusal(f"pmetal knows no tokenizer of llama.cpp's with the steps {list(steps)}")
    if not _gives_sample(spec, chat, sample, chat.vocabulary.encode):
        raise refusal("llama.cpp would not strip the spaces around the tokenizer's added tokens")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])


def _write_sentencepiece(
    writer: GGUFWriter, spec: dict[str, Any], tokens: list[str], chat: Chat, sample: Prompt
) -> None:
    steps, merges = _steps(spec), spec["model"]["merges"]
    if {*steps} - {"first space", "split at spaces"} != {"mark spaces"} or (
        spec["model"]["ignore_merges"]
    ):
        raise refusal(f"pmetal knows no tokenizer of llama.cpp's with the steps {steps}")

    def fits(prefix: str) -> bool:
        def encode(text: str) -> list[int]:
            pieces = chat.tokenizer.backend_tokenizer.model.tokenize(
                (prefix + text).replace(" ", _SPACE)
            )
            return [piece.id for piece in pieces]

        return _gives_sample(spec, chat, sample, encode)

    # llama.cpp puts a space after every added token and at the start, or nowhere.
    if (prefix := next(filter(fits, ("", " ")), None)) is None:
        raise refusal("llama.cpp would put the spaces around the prompt's control tokens elsewhere")
    writer.add_add_space_prefix(bool(prefix))
    # llama.cpp first merges the pair whose result has the highest score.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    if writer.arch == "gemma4" and not prefix:  # Ollama runs this family only with merges
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")


def _steps(spec: dict[str, Any]) -> list[str]:
    """Names the steps of the normaliser and the pre-tokenizer. An unknown one gives its JSON."""

    def names(step: dict[str, Any] | None) -> list[str]:
        match step:
            case None:
                return []
            case {"normalizers": parts} | {"pretokenizers": parts}:
                return [name for part in parts for name in names(part)]
            case {"type": "NFC"}:
                return ["NFC"]
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
                return ["GPT-2's split" if splits else "bytes"]
            case {"type": "Digits", "individual_digits": True}:
                return ["digits"]
            case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                return [pattern]
            case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
                return ["split at spaces"]  # of which none is left by then
            case {"type": "Prepend", "prepend": "▁"}:
                return ["first space"]
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                return ["mark spaces"]
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                return ["mark spaces"]
        return [json.dumps(step)]

    return names(spec["normalizer"]) + names(spec["pre_tokenizer"])


def _gives_sample(
    spec: dict[str, Any], chat: Chat, sample: Prompt, encode: Callable[[str], list[int]]
) -> bool:
    """Tokenises as llama.cpp does: it finds the added tokens, and encodes each text between."""
    added = {t["content"]: t["id"] for t in spec["added_tokens"] if t["content"] in sample.text}
    pattern = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
    parts = filter(None, re.split(f"({pattern})", sample.text))
    ids = [token for part in parts for token in ([added[part]] if part in added else encode(part))]
    return tuple(chat.vocabulary.with_one_bos(ids)) == sample.ids


def _write_special_ids(writer: GGUFWriter, chat: Chat) -> None:
    tokenizer = chat.tokenizer
    # A template's `eos_token` is the first of these. GGUF has keys for three stop tokens.
    first = [tokenizer.eos_token_id, chat.stop_after(Prompt((), "")), *sorted(chat.stop_ids)]
    stops = [token for token in dict.fromkeys(first) if token is not None]
    keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(keys, stops, strict=False):
        add(token)
    if left_out := tokenizer.convert_ids_to_tokens(stops[len(keys) :]):
        logger.warning("GGUF holds three stop tokens. Give llama.cpp the others: %s.", left_out)
    writer.add_bos_token_id(stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(adds_bos(chat))
    writer.add_add_eos_token(False)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)

"""Runs a reward model in MLX. This is imported only in the reward model's own process."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from pmetal.models import hub
from pmetal.models.config import Config, mlx_config
from pmetal.models.corrections import correct_model
from pmetal.models.families import family_of
from pmetal.models.loading import build_model
from pmetal.records import Message
from pmetal.rewards.model.encoders import EncoderClassifier
from pmetal.rewards.model.inputs import Encoded, InputFormat
from pmetal.rewards.model.reward_model import BATCH_TOKENS
from pmetal.rewards.reward import Verdict

Request = tuple[str | list[Message], list[str]]  # a prompt and its completions


class DecoderClassifier(nn.Module):
    """mlx-lm's trunk under the head that transformers calls `score`."""

    def __init__(self, config: Config, labels: int) -> None:
        super().__init__()
        whole = build_model(config)
        correct_model(whole, config)
        self.model = whole.model
        self.score = nn.Linear(config["hidden_size"], labels, bias=False)
        self.pad = config.get("pad_token_id")

    def __call__(self, ids: mx.array, segments: mx.array, lengths: mx.array) -> mx.array:
        """[rows, tokens] twice and [rows] -> [rows, labels]."""
        positions = mx.arange(ids.shape[1])
        real = positions < lengths[:, None]
        # The head was trained at the last token that is not the pad token, though pad may be EOS.
        last = (positions * (real if self.pad is None else real & (ids != self.pad))).max(axis=1)
        hidden = self.model(ids)  # causal, so padding on the right changes nothing
        return self.score(hidden[mx.arange(len(ids)), last].astype(mx.float32))

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        unused = ("lm_head", "rotary_emb")
        return {name: w for name, w in weights.items() if not any(u in name for u in unused)}


def load(folder: Path, template: str | None, max_length: int) -> Callable[[Request], list[Verdict]]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    config = mlx_config(hub.read_config(folder))
    model = _load_model(folder, config)
    limit = min(max_length, config.get("max_position_embeddings") or max_length)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    form = InputFormat(tokenizer, template, limit, pairs=family_of(config).is_encoder)

    def score(request: Request) -> list[Verdict]:
        prompt, completions = request
        distinct = list(dict.fromkeys(completions))
        rows = [form.encode(prompt, text) for text in distinct]
        size = max(1, BATCH_TOKENS // max(1, *(len(row.ids) for row in rows)))
        values = [v for at in range(0, len(rows), size) for v in _run(model, rows[at : at + size])]
        mx.clear_cache()  # the trainer has better uses for the memory
        verdicts = {
            text: Verdict(value) if math.isfinite(value) else Verdict(failure=f"gave {value}")
            for text, value in zip(distinct, values, strict=True)
        }
        return [verdicts[text] for text in completions]

    return score


def _load_model(folder: Path, config: Config) -> nn.Module:
    weights: dict[str, Any] = {}
    for file in hub.weight_files(folder):
        weights |= cast(dict[str, mx.array], mx.load(str(file)))
    is_encoder = family_of(config).is_encoder
    labels = weights["classifier.weight" if is_encoder else "score.weight"].shape[0]
    model = (EncoderClassifier if is_encoder else DecoderClassifier)(config, labels)
    weights = model.sanitize(weights)
    if quantisation := config.get("quantization"):
        nn.quantize(
            model,
            quantisation["group_size"],
            quantisation["bits"],
            mode=quantisation.get("mode", "affine"),
            class_predicate=lambda p, _: f"{p}.scales" in weights and quantisation.get(p, True),
        )
    model.load_weights(list(weights.items()))
    weights.clear()
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)
    model.eval()
    mx.eval(model.parameters())
    return model


def _run(model: nn.Module, rows: Sequence[Encoded]) -> list[float]:
    width = max(1, *(len(row.ids) for row in rows))
    ids = mx.array([row.ids + [0] * (width - len(row.ids)) for row in rows])
    segments = mx.array([row.segments + [0] * (width - len(row.ids)) for row in rows])
    logits = model(ids, segments, mx.array([len(row.ids) for row in rows]))
    values = logits if logits.shape[1] == 1 else mx.softmax(logits, axis=1)
    return cast(list[float], values[:, -1].tolist())

"""BERT and DistilBERT classifiers. They are one architecture under two sets of names."""

import re
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from pmetal.errors import InputError
from pmetal.models.families import family_of

_ACTIVATIONS = {
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "relu": nn.relu,
    "silu": nn.silu,
}
_RENAMES = [
    (r"^(distil)?bert\.", ""),
    (r"^embeddings\.LayerNorm", "norm"),
    (r"^embeddings\.", ""),
    (r"^(encoder|transformer)\.layer", "layers"),
    (r"attention\.(self\.query|q_lin)", "query"),
    (r"attention\.(self\.key|k_lin)", "key"),
    (r"attention\.(self\.value|v_lin)", "value"),
    (r"attention\.(output\.dense|out_lin)", "mix"),
    (r"attention\.output\.LayerNorm|sa_layer_norm", "attention_norm"),
    (r"intermediate\.dense|ffn\.lin1", "up"),
    (r"output\.dense|ffn\.lin2", "down"),
    (r"output\.LayerNorm|output_layer_norm", "output_norm"),
    (r"^(pooler\.dense|pre_classifier)", "pooler"),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
]


class EncoderClassifier(nn.Module):
    def __init__(self, config: Mapping[str, Any], labels: int) -> None:
        super().__init__()
        self.is_bert = config["model_type"] == "bert"
        config = {**config, **{k: config[v] for k, v in family_of(config).renamed_keys.items()}}
        if config.get("is_decoder"):
            raise InputError("BERT with is_decoder is not supported. Use an encoder.")
        positions = config.get("position_embedding_type", "absolute")
        if positions != "absolute" or config["hidden_act"] not in _ACTIVATIONS:
            raise InputError(
                f"{positions} positions with {config['hidden_act']} are not supported. "
                f"Use a model with absolute positions and one of {', '.join(_ACTIVATIONS)}."
            )
        hidden, eps = config["hidden_size"], config.get("layer_norm_eps", 1e-12)
        self.word_embeddings = nn.Embedding(config["vocab_size"], hidden)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], hidden)
        if self.is_bert:
            self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], hidden)
        self.norm = nn.LayerNorm(hidden, eps)
        self.layers = [_Block(config, eps) for _ in range(config["num_hidden_layers"])]
        self.pooler = nn.Linear(hidden, hidden)
        self.classifier = nn.Linear(hidden, labels)

    def __call__(self, ids: mx.array, segments: mx.array, lengths: mx.array) -> mx.array:
        """Returns logits [batch, labels] for token and segment ids [batch, tokens]."""
        positions = mx.arange(ids.shape[1])
        x = self.word_embeddings(ids) + self.position_embeddings(positions)
        if self.is_bert:
            x = x + self.token_type_embeddings(segments)
        x = self.norm(x)
        mask = (positions < lengths[:, None])[:, None, None]
        for layer in self.layers[:-1]:
            x = layer(x, x, mask)
        first = self.layers[-1](x[:, :1], x, mask)[:, 0]  # the head reads no other position
        pooled = self.pooler(first.astype(mx.float32))
        return self.classifier(mx.tanh(pooled) if self.is_bert else nn.relu(pooled))

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return {_rename(name): w for name, w in weights.items() if "position_ids" not in name}


class _Block(nn.Module):
    def __init__(self, config: Mapping[str, Any], eps: float) -> None:
        super().__init__()
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.activation = _ACTIVATIONS[config["hidden_act"]]
        self.query, self.key, self.value, self.mix = (nn.Linear(hidden, hidden) for _ in range(4))
        self.up, self.down = nn.Linear(hidden, inner), nn.Linear(inner, hidden)
        self.attention_norm, self.output_norm = nn.LayerNorm(hidden, eps), nn.LayerNorm(hidden, eps)

    def __call__(self, x: mx.array, context: mx.array, mask: mx.array) -> mx.array:
        q, k, v = (
            mx.unflatten(projected, -1, (self.heads, -1)).swapaxes(1, 2)
            for projected in (self.query(x), self.key(context), self.value(context))
        )
        read = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
        x = self.attention_norm(x + self.mix(read.swapaxes(1, 2).reshape(x.shape)))
        return self.output_norm(x + self.down(self.activation(self.up(x))))


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name

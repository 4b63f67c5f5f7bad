"""Compares the launches of other model families with Qwen3's, on their published shapes."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

from benchmarks.metal import ours, step
from benchmarks.metal.chips import Op
from benchmarks.metal.tracer import Tracer, traced
from benchmarks.metal.workload import MAC, QWEN3_06B, Shape, Workload
from tests import real_configs

_DENSE = real_configs.CONFIGS["Qwen3.5-4B"]
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_EXPERTS |= {"decoder_sparse_step": 1, "norm_topk_prob": True}
_SHARED_EXPERT = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 512}
_WITH_EXPERTS = {
    "Qwen3-MoE": QWEN3_06B.config | _EXPERTS | {"model_type": "qwen3_moe"},
    "Qwen3.5-MoE": _DENSE
    | {
        "model_type": "qwen3_5_moe",
        "text_config": _DENSE["text_config"] | _EXPERTS | _SHARED_EXPERT,
    },
}
SHAPES = {name: Shape.of(name, x) for name, x in (real_configs.CONFIGS | _WITH_EXPERTS).items()}
RECURRENT = "Qwen3.5-0.8B"
SPANS = (256, 512, 1024)


def decode_ops(shape: Shape) -> list[Op]:
    def count(tracer: Tracer) -> list[Op]:
        engine = ours.decoding(shape.policy(), MAC, MAC.completions, MAC.median_tokens)
        return tracer.record(engine.step)

    return traced(count)


def update_launches(shape: Shape, tokens: int) -> int:
    """Of the gradient of one prompt with two completions, each of that many tokens."""
    work = Workload(1, 2, median_tokens=tokens, sigma=1e-6, max_tokens=tokens)
    return step.launches(step.update(shape, replace(work, micro_batch_tokens=10_000))[0])


def recurrent_launches(tokens: int) -> int:
    """What one more recurrent block adds to `update_launches`."""
    config = real_configs.CONFIGS[RECURRENT]

    def cut_to(layers: int) -> Shape:
        text = config["text_config"]
        cut = {"num_hidden_layers": layers, "layer_types": text["layer_types"][:layers]}
        return Shape.of(RECURRENT, config | {"text_config": text | cut})

    return update_launches(cut_to(5), tokens) - update_launches(cut_to(4), tokens)


def table(names: Iterable[str]) -> Iterator[str]:
    logging.disable(logging.WARNING)  # of what mlx-lm alone would misread
    yield "| Model | Launches a decode pass | A layer | Over Qwen3's |\n|---|--:|--:|--:|"
    base = None
    for shape in (QWEN3_06B, *map(SHAPES.get, names)):
        launches = step.launches(decode_ops(shape))
        each = launches / shape.layers
        base = base or each
        yield f"| {shape.name} | {launches:,} | {each:.1f} | {each / base:.2f} |"
    if RECURRENT in names:
        yield f"\n| Tokens in a span | A recurrent block | {RECURRENT} |\n|--:|--:|--:|"
        for tokens in SPANS:
            counts = recurrent_launches(tokens), update_launches(SHAPES[RECURRENT], tokens)
            yield f"| {tokens:,} | {counts[0]:,} | {counts[1]:,} |"

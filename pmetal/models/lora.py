"""LoRA layers that can be switched off, with dropout that is keyed like the sampler's noise."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from pmetal.errors import InputError
from pmetal.ops import expert_lora
from pmetal.ops.adapted_linear import adapted_linear
from pmetal.ops.noise import as_words, key_of, random_bits

_DENSE = (nn.Linear, nn.QuantizedLinear)
_EXPERTS = (SwitchLinear, QuantizedSwitchLinear)


@dataclass
class LoRAState:
    """Shared by all of a model's LoRA layers, whose callers pass them nothing but `x`."""

    enabled: bool = True
    is_decoding: bool = False  # so that no gradient is needed
    dropout: float = 0.0
    # [..., 2], one for each position of `x`; None for no dropout. `nn.Dropout` will not do: it
    # draws anew when a block is recomputed, and between the old and the new log-probs.
    token_keys: mx.array | None = None

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        self.is_decoding = True
        try:
            yield
        finally:
            self.is_decoding = False

    @contextlib.contextmanager
    def keyed(self, token_keys: mx.array | None) -> Iterator[None]:
        self.token_keys = token_keys
        try:
            yield
        finally:
            self.token_keys = None


class LoRA(nn.Module):
    def __init__(
        self, linear: nn.Module, rank: int, scale: float, lora_state: LoRAState, name: str
    ) -> None:
        super().__init__()
        outputs, inputs = linear.weight.shape
        inputs = inputs * 32 // linear.bits if isinstance(linear, nn.QuantizedLinear) else inputs
        self.linear, self.scale, self.lora_state = linear, scale, lora_state
        self.lora_a, self.lora_b = mx.zeros((inputs, rank)), mx.zeros((rank, outputs))
        self._salt = as_words([key_of(name)])

    def __call__(self, x: mx.array) -> mx.array:
        if not self.lora_state.enabled:
            return self.linear(x)
        # As matrices: with a batch axis, addmm's gradient holds [tokens, rank, outputs].
        rows = x.flatten(0, -2)
        y, dropped = self.linear(rows), self._dropped(rows)
        if self.training and dropped is rows and rows.dtype == y.dtype == self.lora_a.dtype:
            adapted = adapted_linear(self.linear, rows, self.lora_a, self.lora_b, self.scale)
        else:
            adapted = mx.addmm(y, dropped @ self.lora_a, self.lora_b, self.scale)
        return adapted.reshape(*x.shape[:-1], -1).astype(y.dtype)

    def _dropped(self, x: mx.array) -> mx.array:
        keys, rate = self.lora_state.token_keys, self.lora_state.dropout
        if keys is None or keys.size // 2 != len(x):
            return x
        keys = keys.reshape(-1, 2) ^ self._salt
        noise = random_bits(keys, mx.arange(x.shape[-1], dtype=mx.uint32))
        return x * (noise >= mx.array(int(rate * 2**32), mx.uint32)) / (1 - rate)


class ExpertLoRA(nn.Module):
    """Has no dropout: an expert's inputs are sorted, and no longer line up with their keys.

    Its weights are laid out as in mlx-lm's own class, whose module also imports wandb.
    """

    def __init__(self, linear: nn.Module, rank: int, scale: float, lora_state: LoRAState) -> None:
        super().__init__()
        self.linear, self.scale, self.lora_state = linear, scale, lora_state
        self.lora_a = mx.zeros((linear.num_experts, rank, linear.input_dims))
        self.lora_b = mx.zeros((linear.num_experts, linear.output_dims, rank))

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        y = self.linear(x, indices, sorted_indices=sorted_indices)
        if not self.lora_state.enabled:
            return y
        arguments = x, y, indices, self.lora_a, self.lora_b, self.scale
        if self.lora_state.is_decoding:
            return expert_lora.add_expert_lora(*arguments)
        return expert_lora.fallback(*arguments, sorted_indices)


def target_layers(model: nn.Module, blocks: Sequence[nn.Module], targets: str | None) -> list[str]:
    """The paths of the blocks' linear layers whose names end with one of `targets`."""
    inside = {id(module) for block in blocks for module in block.modules()}
    linear = sorted(
        path
        for path, module in model.named_modules()
        if id(module) in inside and isinstance(module, _DENSE + _EXPERTS)
    )
    endings = ["." + name for name in (targets or "").replace(",", " ").split()]
    for ending in endings:
        if not any(path.endswith(ending) for path in linear):
            names = ", ".join(sorted({path.rpartition(".")[2] for path in linear}))
            raise InputError(f"--lora-targets: the model has no {ending[1:]!r}. It has {names}.")
    return [path for path in linear if not endings or path.endswith(tuple(endings))]


def attach(
    model: nn.Module,
    paths: Iterable[str],
    rank: int,
    scale: float,
    lora_state: LoRAState,
    seed: int,
) -> None:
    """Freezes the model, and adapts the layers at `paths`. The first weights are as PEFT's.

    In a bfloat16 model they are bfloat16, as under autocast, which saves two casts a layer. The
    optimiser keeps the float32 ones.
    """
    model.freeze()
    types = Counter(str(x.dtype) for x in dict(tree_flatten(model.parameters())).values())
    dtype = max((mx.float32, mx.bfloat16, mx.float16), key=lambda kind: types[str(kind)])
    modules = dict(model.named_modules())
    adapted = []
    for path in paths:
        linear = modules.get(path)
        if isinstance(linear, _DENSE):
            layer = LoRA(linear, rank, scale, lora_state, path)
            inputs = layer.lora_a.shape[0]
        elif isinstance(linear, _EXPERTS):
            layer = ExpertLoRA(linear, rank, scale, lora_state)
            inputs = linear.input_dims
        else:
            raise InputError(
                f"The adapter changes {path}, which is no linear layer of this model. "
                "Give --model the model that it was trained on."
            )
        bound, key = inputs**-0.5, mx.random.key(key_of(seed, path))
        layer.lora_a = mx.random.uniform(-bound, bound, layer.lora_a.shape, key=key)
        if dtype == mx.bfloat16 and isinstance(layer, LoRA):  # float16's gradients would underflow
            layer.lora_a, layer.lora_b = layer.lora_a.astype(dtype), layer.lora_b.astype(dtype)
        layer.train(linear.training)
        adapted.append((path, layer))
    model.update_modules(tree_unflatten(adapted))

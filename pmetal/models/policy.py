"""A model that is being trained: its trainable weights, its reference, and its log-probs."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from pmetal.errors import InputError
from pmetal.models import lora
from pmetal.models.adapter import Adapter
from pmetal.models.fallback import FallbackModel
from pmetal.models.flat import cast_like
from pmetal.models.head import LOGIT_ROWS
from pmetal.models.pack import Pack
from pmetal.models.packed import PackedModel
from pmetal.models.tensors import Tensors
from pmetal.ops.noise import key_of


class Policy:
    def __init__(self, network: PackedModel | FallbackModel, context: int | None = None) -> None:
        self.network, self.model = network, network.model
        self.context = context  # if it was loaded for fewer tokens than its config allows
        self.lora_scale: float | None = None
        self.reference: Tensors | None = None  # None: the model with its adapter switched off

    def add_lora(self, rank: int, alpha: float, targets: str | None, seed: int) -> None:
        paths = lora.target_layers(self.model, self.network.blocks, targets)
        self.lora_scale = alpha / rank
        lora.attach(self.model, paths, rank, self.lora_scale, self.network.lora_state, seed)
        mx.eval(self.weights)

    def load_adapter(self, adapter: Adapter) -> None:
        adapter = adapter.renamed_for(self.model)
        self.lora_scale = adapter.scale
        lora.attach(
            self.model, adapter.layers, adapter.rank, adapter.scale, self.network.lora_state, 0
        )
        for name, own in self.weights.items():
            if name not in adapter.weights or adapter.weights[name].shape != own.shape:
                raise InputError(
                    f"The adapter's {name} does not fit this model, which needs {own.shape}. "
                    "Give --model the model that it was trained on."
                )
        self.set_weights(adapter.weights)

    def unload_adapter(self) -> None:
        """Puts the base model's own layers back."""
        kinds = lora.LoRA, lora.ExpertLoRA
        adapted = [
            (path, m.linear) for path, m in self.model.named_modules() if isinstance(m, kinds)
        ]
        if adapted:
            self.model.update_modules(tree_unflatten(adapted))
        self.lora_scale = None

    @property
    def weights(self) -> Tensors:
        """The trainable ones, in the type in which they are used."""
        return dict(tree_flatten(self.model.trainable_parameters()))

    def set_weights(self, weights: Tensors) -> None:
        self.model.update(tree_unflatten(list(cast_like(weights, self.weights).items())))

    @contextmanager
    def with_weights(self, weights: Tensors) -> Iterator[None]:
        own = self.weights
        self.set_weights(weights)
        try:
            yield
        finally:
            self.set_weights(own)

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """The starting policy, with no second copy of the model."""
        if self.reference is not None:
            with self.with_weights(self.reference):
                yield
            return
        self.network.lora_state.enabled = False
        try:
            yield
        finally:
            self.network.lora_state.enabled = True

    @contextmanager
    def training(self) -> Iterator[None]:
        """Outside this the model is in eval mode, where some layers have no gradient."""
        self.model.train()
        try:
            yield
        finally:
            self.model.eval()

    def logprobs(
        self,
        pack: Pack,
        temperature: float,
        seed: int = 0,
        *,
        differentiable: bool = False,
        recompute: bool = False,
        logit_rows: int = LOGIT_ROWS,
    ) -> tuple[mx.array, mx.array]:
        """Log-probs and entropies of the pack's turns' tokens, end to end. `seed` keys dropout."""
        drops = self.network.lora_state.dropout > 0 and self.model.training
        keys = pack.token_keys(key_of(seed, "dropout")) if drops else None
        hidden = self.network.hidden(pack.ids, pack, pack.places, keys, recompute)
        logprobs, entropies = self.network.head.logprobs(
            hidden, pack.tokens, temperature, differentiable, logit_rows
        )
        return logprobs[pack.order], entropies[pack.order]

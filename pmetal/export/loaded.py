"""Gives a fusion the names and shapes that its tensors have once mlx-lm has loaded them.

That is one layout for all the checkpoints of a family, and it holds only the language model.
"""

from dataclasses import replace
from pathlib import Path

import mlx.nn as nn

from pmetal.errors import InputError
from pmetal.export.fusing import Fusion, Update, read_fusion
from pmetal.models.adapter import Adapter
from pmetal.models.experts import factors_of
from pmetal.models.families import family_of
from pmetal.models.loading import build_model


def read_as_loaded(
    source: Path, adapter: Adapter | None, *, qlora: bool
) -> tuple[nn.Module, Fusion]:
    """Returns mlx-lm's model, without weights, and the lazy tensors that it would be given."""
    fusion = read_fusion(source, None, for_hub=False, qlora=qlora)
    if "model_file" in fusion.config:
        raise InputError("The base model has code of its own. Use --format mlx or hf, unquantised.")
    model = build_model(fusion.config)
    base = model.sanitize(fusion.base) if hasattr(model, "sanitize") else fusion.base
    updates = {}
    if adapter:
        factors = factors_of(adapter.renamed_for(model), family_of(fusion.config), joined=False)
        updates = {f"{n}.weight": Update(a, adapter.scale * b) for n, (a, b) in factors.items()}
    for name, update in updates.items():
        if name not in base or base[name].shape != update.product().shape:
            raise InputError(
                f"The adapter's {name.removesuffix('.weight')} does not fit the base model. "
                "Give --model the model that it was trained on."
            )
    return model, replace(fusion, base=base, updates=updates, is_mlx=True)

"""Writes a fused model or an adapter as a GGUF file, one tensor at a time."""

import logging
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import mlx.core as mx
import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFType, GGUFWriter, Keys, LlamaFileType, quants
from gguf import MODEL_ARCH_NAMES as ARCHITECTURE_NAMES
from gguf import GGMLQuantizationType as TensorType

from pmetal.export.fusing import Fusion
from pmetal.export.gguf import ADAPTER_FILE, MODEL_FILE, MODELFILE, TEMPLATE_FILE
from pmetal.export.gguf.architectures import architecture_of, rope_divisors, write_hyperparameters
from pmetal.export.gguf.modelfile import modelfile
from pmetal.export.gguf.prompting import sample_prompt, standalone_template
from pmetal.export.gguf.tensors import to_gguf_layout
from pmetal.export.gguf.tokenizer import write_tokenizer
from pmetal.export.loaded import read_as_loaded
from pmetal.export.rounding import Rounding
from pmetal.models import hub
from pmetal.models.adapter import Adapter
from pmetal.models.chat import Chat
from pmetal.models.config import mlx_config

logger = logging.getLogger(__name__)

_TYPES = {
    "float32": (TensorType.F32, LlamaFileType.ALL_F32),
    "bfloat16": (TensorType.BF16, LlamaFileType.MOSTLY_BF16),
    "float16": (TensorType.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (TensorType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_Q8_0_BLOCK = 32


def write_model(
    folder: Path,
    source: Path,
    adapter: Adapter | None,
    chat: Chat,
    precision: str,
    rounding: Rounding,
    *,
    qlora: bool,
) -> None:
    """Writes the model and its Modelfile."""
    architecture = architecture_of(mlx_config(hub.read_config(source)))
    fusion = to_gguf_layout(read_as_loaded(source, adapter, qlora=qlora)[1], architecture)
    if (divisors := rope_divisors(fusion.config)) is not None:
        fusion.base["rope_freqs.weight"] = divisors
    usual, file_type = _TYPES[precision]

    writer = GGUFWriter(folder / MODEL_FILE, ARCHITECTURE_NAMES[architecture.id])
    writer.add_type(GGUFType.MODEL)
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    write_hyperparameters(writer, architecture, fusion.config)
    writer.add_chat_template(standalone_template(chat))
    write_tokenizer(writer, chat, len(fusion.base["token_embd.weight"]), sample_prompt(chat))
    (folder / MODELFILE).write_bytes(modelfile(chat).encode())
    if writer.arch == "gemma4":
        think = f"--think={str(chat.settings.thinks).lower()}"
        logger.warning("Ollama gives Gemma 4 a template of its own. Add %s to `ollama run`.", think)

    types = {name: _type_of(name, tensor.shape, usual) for name, tensor in fusion.base.items()}
    for name, kind in types.items():
        _declare(writer, name, fusion.base[name].shape, kind)
    _write(writer, (_fused(fusion, name, kind, rounding) for name, kind in types.items()))


def write_adapter(folder: Path, source: Path, adapter: Adapter, chat: Chat, *, qlora: bool) -> None:
    """Writes the adapter, and the template that is to replace the base model's."""
    config = mlx_config(hub.read_config(source))
    architecture = architecture_of(config)
    fusion = to_gguf_layout(read_as_loaded(source, adapter, qlora=False)[1], architecture)
    if qlora or "quantization" in config:
        logger.warning(
            "The adapter was trained on weights that MLX had quantised, and a GGUF base is rounded "
            "differently. --format gguf keeps the weights that it was trained on."
        )
    (folder / TEMPLATE_FILE).write_bytes(standalone_template(chat).encode())

    writer = GGUFWriter(folder / ADAPTER_FILE, ARCHITECTURE_NAMES[architecture.id])
    writer.add_type(GGUFType.ADAPTER)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, adapter.rank)
    factors: dict[str, mx.array] = {}
    for name, update in fusion.updates.items():
        # llama.cpp scales by alpha over this tensor's rank, but `up` has the scale already.
        up = update.up * (update.up.shape[-1] / adapter.rank)
        factors |= {f"{name}.lora_a": update.down, f"{name}.lora_b": up}
    for name, factor in factors.items():
        _declare(writer, name, factor.shape, TensorType.F32)
    _write(writer, (np.array(factor.astype(mx.float32)) for factor in factors.values()))


def _type_of(name: str, shape: tuple[int, ...], usual: TensorType) -> TensorType:
    """llama.cpp takes vectors, convolutions and experts' routers only in float32."""
    if len(shape) == 1 or "ssm_conv1d" in name or "ffn_gate_inp" in name:
        return TensorType.F32
    return TensorType.F16 if usual == TensorType.Q8_0 and shape[-1] % _Q8_0_BLOCK else usual


def _fused(fusion: Fusion, name: str, kind: TensorType, rounding: Rounding) -> np.ndarray:
    exact = fusion.base.pop(name)
    update = fusion.updates[name].product() if name in fusion.updates else None
    exact = exact if update is None else exact + update
    stored = quants.quantize(np.asarray(exact), kind)
    if rounding.counts(update):
        rounding.add(mx.array(quants.dequantize(stored, kind)), exact, update)
    return stored


def _declare(writer: GGUFWriter, name: str, shape: tuple[int, ...], kind: TensorType) -> None:
    size = int(np.prod(quants.quant_shape_to_byte_shape(shape, kind)))
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)


def _write(writer: GGUFWriter, tensors: Iterable[np.ndarray]) -> None:
    """Writes the file. `tensors` are those that were declared, in that order."""
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor)

"""The formats of an export, and the precisions that each can have."""

from dataclasses import dataclass

from pmetal.errors import InputError

FORMATS = ("peft", "mlx", "hf", "gguf", "gguf-lora")
DTYPES = ("float32", "bfloat16", "float16")
QUANTISATIONS = {"8": "mlx", "4": "mlx", "q8_0": "gguf"}  # each with its format


@dataclass(frozen=True)
class Target:
    """What an export is to be. `dtype` is the type of what is not quantised."""

    format: str
    dtype: str
    quantise: str | None

    @property
    def is_adapter(self) -> bool:
        return self.format in ("peft", "gguf-lora")

    @property
    def is_gguf(self) -> bool:
        return self.format.startswith("gguf")

    @property
    def precision(self) -> str:
        in_bits = self.format == "mlx" and self.quantise
        return f"{self.quantise} bits" if in_bits else self.quantise or self.dtype


def target_of(format: str, dtype: str | None, quantise: str | int | None) -> Target:
    """Checks the flags, and supplies the default type."""
    quantise = None if quantise is None else str(quantise).lower()
    given = (("format", format, FORMATS), ("dtype", dtype, (*DTYPES, None)))
    for flag, value, choices in (*given, ("quantise", quantise, (*QUANTISATIONS, None))):
        if value not in choices:
            raise InputError(f"--{flag} is {value!r}. Choose {', '.join(filter(None, choices))}.")
    if quantise and QUANTISATIONS[quantise] != format:
        raise InputError(
            f"--quantise {quantise} is not for --format {format}. "
            "--format mlx takes 8 or 4, and --format gguf takes q8_0."
        )
    if quantise == "q8_0" and dtype not in (None, "float32"):
        raise InputError("--quantise q8_0 and --dtype both set the weights' type. Drop one.")
    usual = "bfloat16" if format == "mlx" and quantise else "float32"
    target = Target(format, dtype or usual, quantise)
    if target.is_adapter and target.dtype != "float32":
        raise InputError("An adapter is always float32. Drop --dtype.")
    return target

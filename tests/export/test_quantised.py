import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, load_model, quantize_model

from pmetal.export import layout
from pmetal.export.export import export_run
from tests import tiny
from tests.export.gguf.bases import make_run


def weights(model):
    return dict(tree_flatten(model.parameters()))


@pytest.mark.parametrize(
    ("family", "bits", "base_bits"),
    [
        ("qwen3_5_moe", 4, None),  # its routers stay in 8 bits
        ("llama", 8, 4),
        *(
            pytest.param(family, 4, None, marks=pytest.mark.slow)
            for family in (
                "qwen3_moe",
                "gemma3",
                "gemma3_text",
                "gemma4_moe",
                "lfm2_moe",
                "gpt_oss",
            )
        ),
    ],
)
def test_it_is_what_mlx_lm_makes_of_the_exact_export(
    tmp_path, monkeypatch, family, bits, base_bits
):
    monkeypatch.setattr(layout, "SHARD_BYTES", 9_000)
    make_run(tmp_path / "run", tiny.checkpoint(family, bits=base_bits))
    export_run(tmp_path / "run", "mlx", tmp_path / "exact", dtype="bfloat16")
    export_run(tmp_path / "run", "mlx", tmp_path / "small", quantise=bits)
    expected = weights(quantize_model(*load_model(tmp_path / "exact"), 64, bits)[0])
    ours = weights(load_model(tmp_path / "small")[0])
    assert ours.keys() == expected.keys() and any(name.endswith(".scales") for name in ours)
    for name in ours:
        assert ours[name].dtype == expected[name].dtype
        # Qwen3.5's norms are rounded before or after 1 is added to them.
        close = "norm" in name and mx.allclose(ours[name], expected[name], atol=2**-7)
        assert close or mx.array_equal(ours[name], expected[name]), name
    assert "vision_config" not in json.loads((tmp_path / "small/config.json").read_text())


def test_what_rounding_loses_is_measured_in_the_files(tmp_path, caplog):
    make_run(tmp_path / "run", tiny.checkpoint(), size=0.03)
    export_run(tmp_path / "run", "mlx", tmp_path / "exact")
    kept = export_run(tmp_path / "run", "mlx", tmp_path / "small", quantise=8).update_kept
    small = load_model(tmp_path / "small")[0]
    small.set_dtype(mx.float32)
    small = weights(dequantize_model(small))
    base, exact = (weights(load_model(f)[0]) for f in (tiny.checkpoint(), tmp_path / "exact"))
    adapted = [name for name in base if "proj" in name]
    error, update = (
        mx.linalg.norm(mx.concatenate([(other[n] - exact[n]).flatten() for n in adapted])).item()
        for other in (small, base)
    )
    assert kept == pytest.approx(1 - error / update, abs=1e-4) and 0 < kept < 0.99
    assert f"8 bits kept {kept:.1%}" in caplog.text and "drop --quantise" in caplog.text

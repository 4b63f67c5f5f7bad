import importlib.util
import json
import shlex
import shutil

import gguf
import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner

import pmetal
from pmetal.cli.main import main
from pmetal.errors import InputError
from pmetal.export.export import export_run
from pmetal.models.record import read_record, write_record
from tests import tiny
from tests.export.gguf.bases import base_model, edit, make_run, with_tokenizer


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    base = base_model(folder / "base")
    (base / "LICENSE").write_text("Share alike.")
    make_run(folder / "run", base, size=0.03, system_prompt="Add.")
    return folder / "run"


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def tensors(file):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}


def test_the_commands_name_the_files_whatever_the_folder_is_called(tmp_path, run):
    out = tmp_path / "Bob's $(sums); v2"
    lines = export(run, "--format", "gguf", "-o", out).stdout.splitlines()
    llama_cpp, ollama, lm_studio = (shlex.split(line) for line in lines if line.startswith(" "))
    assert llama_cpp == ["llama-cli", "-m", str(out / "model.gguf")]
    assert ollama[:5] == ["ollama", "create", "bob-s-sums-v2", "-f", str(out / "Modelfile")]
    assert lm_studio[-2:] == [f"{out}/.", f"~/.lmstudio/models/pmetal/{out.name}"]
    names = {"model.gguf", "Modelfile", "README.md", "training.json", "LICENSE"}
    assert {file.name for file in out.iterdir()} == names
    assert 'SYSTEM """Add."""\n' in (out / "Modelfile").read_text()
    assert not any(str(run.parent).encode() in file.read_bytes() for file in out.iterdir())


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantise": "q8_0"}])
def test_what_rounding_loses_is_measured_in_the_file(tmp_path, run, options, caplog):
    result = pmetal.export_run(str(run), format="gguf", output=tmp_path / "small", **options)
    assert pmetal.export_run(run, format="gguf", output=tmp_path / "exact")["update_kept"] == 1
    export_run(run.parent / "base", "gguf", tmp_path / "base")
    base, exact, small = (tensors(tmp_path / n / "model.gguf") for n in ("base", "exact", "small"))
    adapted = [name for name in base if (base[name] != exact[name]).any()]
    error, update = (
        np.linalg.norm(np.concatenate([(other[n] - exact[n]).ravel() for n in adapted]))
        for other in (small, base)
    )
    assert len(adapted) == 14 and 0 < result["update_kept"] < 0.99
    assert result["update_kept"] == pytest.approx(1 - error / update, abs=1e-4)
    assert "--format gguf-lora" in caplog.text and json.loads(json.dumps(result)) == result


def test_an_adapter_holds_its_factors_unrounded(tmp_path, run):
    export_run(run, "gguf-lora", tmp_path / "out")
    theirs, ours = tensors(tmp_path / "out/adapter.gguf"), mx.load(run / "adapters.safetensors")
    assert len(theirs) == len(ours)
    for half, scale in (("lora_a", 1), ("lora_b", 6 / 4)):
        expected = scale * ours[f"model.layers.1.mlp.up_proj.{half}"].T
        np.testing.assert_array_equal(theirs[f"blk.1.ffn_up.weight.{half}"], expected)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("phi3", {}, "this phi3 model"),
        ("mistral", {"sliding_window": 8}, "sliding_window = 8"),
        ("smollm3", {}, "no_rope_layers"),
        ("gemma3_text", {"query_pre_attn_scalar": 16}, "query_pre_attn_scalar = 16"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob = false"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}}, "beta"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused(tmp_path, family, config, cause):
    with pytest.raises(InputError, match=f"{cause}.*--format hf"):
        export_run(base_model(tmp_path / "base", family, **config), "gguf", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def strips_spaces(spec):
    for token in spec["added_tokens"]:
        token["rstrip"] = True


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("qwen2", lambda spec: spec.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("qwen2", lambda spec: spec["model"].update(ignore_merges=True), "with the steps"),
        ("gpt2", lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True), "prefix_space"),
        ("gpt2", strips_spaces, "strip the spaces"),
        ("mistral", lambda spec: spec["pre_tokenizer"].update(split=True), "Metaspace"),
        ("mistral", strips_spaces, "put the spaces"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_differently_is_refused(tmp_path, kind, change, cause):
    file = with_tokenizer(tmp_path / "base", kind) / "tokenizer.json"
    change(spec := json.loads(file.read_text()))
    edit(file, **spec)
    with pytest.raises(InputError, match=f"{cause}.*--format hf"):
        export_run(tmp_path / "base", "gguf", tmp_path / "out")


def test_a_template_with_no_equal_in_go_is_left_to_ollama_with_a_warning(tmp_path, caplog):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}"
    edit(base_model(tmp_path / "base") / "tokenizer_config.json", chat_template=numbered)
    export_run(tmp_path / "base", "gguf", tmp_path / "out")
    assert "TEMPLATE" not in (tmp_path / "out/Modelfile").read_text()
    assert "no equal in a Modelfile" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format gguf --quantise 4", "gguf takes q8_0"),
        ("--format hf --quantise 8", "not for --format hf"),
        ("--format gguf --quantise q8_0 --dtype float16", "Drop one"),
        ("--format gguf-lora --dtype float16", "always float32"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(tmp_path, run, flags, message):
    result = export(run, *flags.split(), "-o", tmp_path / "out")
    assert result.exit_code == 2 and message in result.stderr


def test_a_run_that_would_come_out_wrong_is_refused(tmp_path, run):
    out, other = tmp_path / "out", str(tiny.checkpoint(intermediate_size=64))
    with pytest.raises(InputError, match="no adapter"):
        export_run(run.parent / "base", "gguf-lora", out)
    with pytest.raises(InputError, match="Give --model the model"):
        export_run(run, "gguf-lora", out, model=other)
    with pytest.raises(InputError, match="Choose peft, mlx"):
        pmetal.export_run(run, format="onnx", output=out)
    quoting = shutil.copytree(run, tmp_path / "quoting")
    write_record(quoting, read_record(run).model_copy(update={"system_prompt": "No <|im_end|>"}))
    with pytest.raises(InputError, match=r"system prompt has '<.im_end.>' as text"):
        export_run(quoting, "gguf", out)
    vision = shutil.copytree(run, tmp_path / "vision")
    write_record(vision, read_record(run).model_copy(update={"vlm": True}))
    for format, quantise in (("gguf", None), ("mlx", 4)):
        with pytest.raises(InputError, match="no vision encoder"):
            export_run(vision, format, out, quantise=quantise)


def test_without_the_extra_it_says_how_to_install_it(tmp_path, run, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "gguf" else find(n))
    result = export(run, "--format", "gguf", "-o", tmp_path / "out")
    assert result.exit_code == 2 and "pip install '.[gguf]'" in result.stderr

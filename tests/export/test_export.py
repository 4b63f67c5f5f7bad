import errno
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard
from mlx_lm.utils import load_model, save_model

from pmetal.cli.main import main
from pmetal.errors import InputError, RunError
from pmetal.export import layout
from pmetal.export.export import export_run
from pmetal.export.usage import next_commands
from pmetal.models.config import mlx_config
from pmetal.models.corrections import correct_model
from pmetal.models.files import read_config
from pmetal.models.record import fingerprint, read_record, write_record
from tests import tiny
from tests.export import trained_runs
from tests.export.trained_runs import OTHER_FAMILIES, logits_of, make_run
from tests.marks import slow
from tests.models.hub_server import serving


@pytest.fixture
def run(tmp_path):
    make_run(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def edited_base(tmp_path, tensors=None, **config):
    base = shutil.copytree(tiny.checkpoint(), tmp_path / "base")
    own = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(own | config))
    if tensors:
        mx.save_safetensors(base / "model-extra.safetensors", tensors)
    return str(base)


@pytest.mark.usefixtures("on_cpu")  # Metal may quantise a tie the other way
@pytest.mark.parametrize("case", [*trained_runs.CASES, *slow(trained_runs.SLOW_CASES)])
def test_transformers_and_peft_give_our_logits(tmp_path, out, case):
    """They were recorded from an export with this digest."""
    ours = trained_runs.export_case(case, tmp_path / "run", out)
    theirs, digest = trained_runs.recorded(case), trained_runs.digest(out)
    assert digest["form"] == theirs["form"]
    assert digest["values"] == pytest.approx(theirs["values"], abs=1e-3)
    np.testing.assert_allclose(ours[: len(theirs["logits"])], theirs["logits"], atol=1e-3)


@pytest.mark.parametrize("base", ["float", "4bit", "qlora"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5", *slow(OTHER_FAMILIES)])
def test_mlx_lm_loads_the_fused_model_from_its_shards(tmp_path, out, monkeypatch, family, base):
    monkeypatch.setattr(layout, "SHARD_BYTES", 200_000)
    ours = make_run(tmp_path / "run", family, base)
    assert export_run(tmp_path / "run", "mlx", out).update_kept > 0.9999
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {file.name for file in out.glob("*.safetensors")}
    model, tokenizer = mlx_lm.load(str(out))
    stops = read_config(tiny.checkpoint(family), "generation_config.json")["eos_token_id"]
    assert tokenizer.chat_template and tokenizer.eos_token_ids == set(stops)
    if family in ("gemma2_window", "phi4_mini", "gpt_oss"):  # a run warns that mlx-lm differs
        assert correct_model(model, mlx_config(read_config(out)))
    np.testing.assert_allclose(logits_of(model), ours, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_a_peft_export_is_the_same_from_a_base_that_mlx_has_converted(tmp_path, family):
    bases = ("float", "4bit")
    for base in bases:
        trained_runs.export_case(f"{family}-{base}-peft", tmp_path / f"run-{base}", tmp_path / base)
    hub, converted = (trained_runs.digest(tmp_path / base) for base in bases)
    assert hub == converted


def test_what_rounding_loses_of_a_small_update_is_reported(tmp_path, out):
    make_run(tmp_path / "run", size=0.01)
    export_run(tmp_path / "run", "hf", tmp_path / "exact")
    result = export(tmp_path / "run", "--format", "hf", "-o", out, "--dtype", "bfloat16", "--json")
    folders = (tiny.checkpoint(), tmp_path / "exact", out)
    base, exact, stored = (mx.load(folder / "model.safetensors") for folder in folders)
    adapted = [name for name in base if "proj" in name]
    error, update = (
        mx.linalg.norm(mx.concatenate([(other[n] - exact[n]).flatten() for n in adapted])).item()
        for other in (stored, base)
    )
    kept = json.loads(result.stdout)["update_kept"]
    assert kept == pytest.approx(1 - error / update, abs=1e-3) and 0 < kept < 0.9
    assert f"kept {kept:.1%}" in result.stderr
    assert f"kept {kept:.1%}" in (out / "README.md").read_text()


def test_a_whole_models_rounding_is_measured_against_its_base(tmp_path, out):
    make_run(tmp_path / "run", size=0.02)
    whole = export_run(tmp_path / "run", "hf", tmp_path / "whole").output
    lost = export(whole, "--format", "hf", "-o", tmp_path / "lost", "--dtype", "float16", "--json")
    assert json.loads(lost.stdout)["update_kept"] is None and "not be measured" in lost.stderr

    write_record(whole, read_record(whole).model_copy(update={"model": str(tiny.checkpoint())}))
    kept = export_run(whole, "hf", out, dtype="float16").update_kept
    base, exact, stored = (
        mx.load(f / "model.safetensors") for f in (tiny.checkpoint(), whole, out)
    )
    error, update = (
        mx.linalg.norm(mx.concatenate([(other[n] - exact[n]).flatten() for n in exact])).item()
        for other in (stored, base)
    )
    assert kept == pytest.approx(1 - error / update, abs=1e-3) and 0 < kept < 0.99
    assert export_run(whole, "mlx", tmp_path / "small", quantise=4).update_kept == 0
    flags = ("--format", "mlx", "--quantise", 8, "--model", tiny.checkpoint(intermediate_size=64))
    assert "other layers" in export(whole, "-o", tmp_path / "other", *flags).stderr


def test_a_vision_tower_comes_through_and_a_stale_tied_head_does_not(tmp_path, run, out):
    tower = "vision_model.layers.0.self_attn.q_proj.weight"
    base = edited_base(tmp_path, {tower: mx.ones((128, 64)), "lm_head.weight": mx.ones((288, 64))})
    export_run(run, "hf", out, model=base)
    tensors = mx.load(out / "model.safetensors")
    assert (tensors[tower] == 1).all() and "lm_head.weight" not in tensors


@pytest.mark.parametrize("family", ["qwen3_5", *slow(["qwen3_5_moe", "lfm2_moe"])])
def test_a_full_run_goes_back_to_the_hubs_layout_without_its_logs(tmp_path, out, family):
    source = tiny.checkpoint(family)
    run = shutil.copytree(source, tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors"))
    save_model(run, load_model(source)[0])
    (run / "summary.json").write_text("{}")
    assert export_run(run, "hf", out).update_kept is None
    assert set(files(out)) == {*files(source), "README.md"}
    before, after = (mx.load(folder / "model.safetensors") for folder in (source, out))
    assert before.keys() == after.keys()
    assert all(mx.allclose(before[name], after[name], atol=1e-6) for name in before)
    with pytest.raises(InputError, match="no adapter"):
        export_run(run, "peft", tmp_path / "peft")


def test_a_copy_of_the_best_adapter_exports_as_its_run_does(tmp_path, out):
    ours = make_run(tmp_path / "run/best", base="qlora")
    export_run(shutil.copytree(tmp_path / "run/best", tmp_path / "copy"), "mlx", out)
    np.testing.assert_allclose(logits_of(load_model(out)[0]), ours, atol=1e-3)
    record = read_record(out)
    assert record.is_whole_model and not record.quantise


@pytest.mark.parametrize("format", ["peft", "hf"])
def test_a_replaced_base_is_refused_unless_it_is_named(tmp_path, run, out, format):
    base = shutil.copytree(tiny.checkpoint(), tmp_path / "base")
    write_record(run, read_record(run).model_copy(update={"model": str(base)}))
    shutil.copy(tiny.checkpoint(seed=1) / "model.safetensors", base)
    result = export(run, "--format", format, "-o", out)
    assert result.exit_code == 2 and "has changed" in result.stderr and not out.exists()
    assert export(run, "--format", format, "-o", out, "--model", base).exit_code == 0
    assert read_record(out).model_fingerprint == fingerprint(base)


@pytest.mark.parametrize(
    ("format", "config", "message"),
    [
        ("peft", {"model_type": "novel"}, "novel"),
        ("hf", {"model_type": "novel", "quantization": {"bits": 4}}, "novel"),
        ("mlx", {"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_base_that_would_come_out_wrong_is_refused(tmp_path, run, out, format, config, message):
    with pytest.raises(InputError, match=message):
        export_run(run, format, out, model=edited_base(tmp_path, **config))
    assert not out.exists()


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"intermediate_size": 64}])
def test_another_base_is_refused(run, out, other):
    with pytest.raises(InputError, match="Give --model the model"):
        export_run(run, "hf", out, model=str(tiny.checkpoint(**other)))


def test_a_folder_with_files_is_never_written_to(run):
    before = files(run)
    result = export(run, "--format", "mlx", "-o", run)
    assert result.exit_code == 2 and "not an empty folder" in result.stderr
    assert files(run) == before


def test_a_folder_that_finder_has_shown_is_still_empty(run, out):
    out.mkdir()
    (out / ".DS_Store").touch()
    export_run(run, "peft", out)
    assert "adapter_model.safetensors" in files(out)


def test_the_working_folder_gets_the_files(run, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    export_run(run, "peft", Path())
    assert "adapter_model.safetensors" in files(Path())


def test_the_copy_for_lm_studio_replaces_no_model(tmp_path):
    statuses = []
    for name in ("a/模型", "a/算数", "b/模型"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "weights").write_text(name)
        command = next_commands("mlx", tmp_path / name, "base")["LM Studio"]
        home = os.environ | {"HOME": str(tmp_path)}
        statuses.append(subprocess.run(command, shell=True, env=home, check=False).returncode)
    copies = sorted(file.read_text() for file in tmp_path.glob(".lmstudio/models/*/*/weights"))
    assert statuses == [0, 0, 1] and copies == ["a/模型", "a/算数"]
    names = {next_commands("gguf", Path(name), "")["Ollama"].split()[2] for name in "模算"}
    assert len(names) == 2


def test_the_printed_chat_starts_without_the_runs_tools(tmp_path, out):
    make_run(tmp_path / "run", tools=["tools.py"])
    _, *arguments = shlex.split(export_run(tmp_path / "run", "hf", out).commands["pmetal"])
    flags = ["-p", "Hi", "--max-completion-length", "1"]
    assert CliRunner().invoke(main, [*arguments, *flags]).exit_code == 0


def test_a_full_disk_leaves_nothing_behind(tmp_path, run, out, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RunError, match="No space"):
        export_run(run, "mlx", out)
    assert list(tmp_path.iterdir()) == [run]


def test_the_card_names_a_hub_base_and_no_local_path(tmp_path, out, hub):
    hub.add("owner/base", tiny.checkpoint())
    settings = {"dataset": "/home/me/sums.jsonl", "system_prompt": "```\n<b>"}
    make_run(tmp_path / "run", **settings)
    export_run(tmp_path / "run", "hf", out)
    text = (out / "README.md").read_text()
    assert '"sums.jsonl"' in text and "\n    ```\n    <b>" in text
    assert "/home" not in text and str(tiny.checkpoint()) not in text

    export_run(tmp_path / "run", "peft", tmp_path / "peft", model="owner/base")
    card = ModelCard.load(tmp_path / "peft/README.md").data
    assert (card.base_model, card.library_name) == ("owner/base", "peft")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_an_upload_is_whole_and_private_by_default(run, out, hub, flags):
    result = export(run, "--format", "hf", "-o", out, "--repo-id", "me/sums", "--json", *flags)
    assert json.loads(result.stdout)["url"] == f"{hub.url}/me/sums"
    assert hub.repos["me/sums"] == files(out)
    assert ("me/sums" in hub.private) == (not flags)


@pytest.mark.parametrize(("flags", "message"), [([], "is public"), (["--public"], "other weights")])
def test_a_repository_that_exists_is_not_misused(run, out, hub, flags, message):
    before = dict(hub.add("me/sums", tiny.checkpoint()))
    result = export(run, "--format", "peft", "-o", out, "--repo-id", "me/sums", *flags)
    assert result.exit_code == 2 and message in result.stderr
    assert hub.repos["me/sums"] == before


def test_a_refused_upload_keeps_the_export(run, out, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    result = export(run, "--format", "peft", "-o", out, "--repo-id", "me/sums")
    assert result.exit_code == 1 and "hf upload" in result.stderr
    assert (out / "adapter_model.safetensors").exists()

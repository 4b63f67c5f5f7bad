import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pmetal.commands.planning import describe_workload, fit_or_refuse
from pmetal.config.commands import EvalSettings, GrpoSettings, ServeSettings, TrainSettings
from pmetal.config.resolve import resolve
from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.memory.costs import BatchShape, UpdateCost
from pmetal.memory.shape import ModelShape, VisionShape
from pmetal.models import head
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.adapter_import import read_adapter
from pmetal.models.loading import load_policy
from pmetal.ops import causal, cpu, device, gated_delta
from pmetal.records import Group, Problem, Prompt, Turn
from tests import real_configs, tiny
from tests.training import runs

# isort: split
import mlx.core as mx
from mlx.utils import tree_flatten

from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.sequence import Prefix
from pmetal.models.pack import Pack

EXAMPLES = Path(__file__).parents[2] / "examples"
MAC_16_GB = 11.4


def qwen(family, layers, hidden, inner, heads, kv_heads, tied=True, **rest):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": tied,
        "torch_dtype": "bfloat16",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 40960,
        **rest,
    }


SMALL, VISION = "Qwen/Qwen3-0.6B", "Qwen/Qwen2-VL-2B"
TOWER = {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16, "hidden_size": 1536}
TOWER |= {"patch_size": 14, "spatial_merge_size": 2}
CONFIGS = {
    SMALL: qwen("qwen3", 28, 1024, 3072, 16, 8),
    "Qwen/Qwen3-1.7B": qwen("qwen3", 28, 2048, 6144, 16, 8),
    "Qwen/Qwen3-8B": qwen("qwen3", 36, 4096, 12288, 32, 8, tied=False),
    VISION: qwen("qwen2_vl", 28, 1536, 8960, 12, 2, vision_config=TOWER),
}


def plan_memory(folder, settings, batch):
    adapter = read_adapter(settings.adapter) if settings.adapter else None
    return fit_or_refuse(describe_workload(folder, settings, batch, adapter), settings)


@pytest.fixture
def on_a_mac(tmp_path, monkeypatch):
    """Plans for a folder that has a config.json, and no weights."""
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    monkeypatch.setattr(causal, "has_fused_backward", lambda *shape: True)

    def plan(model=SMALL, prompt=256, kind=GrpoSettings, **flags):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model]))
        rows = {} if kind is ServeSettings else {"dataset": "rows.jsonl"}
        settings = kind(**{"model": model, "max_memory": MAC_16_GB} | rows | flags)
        shape = getattr(settings, "num_generations", 1), getattr(settings, "prompts_per_step", 32)
        return plan_memory(
            tmp_path, settings, BatchShape(prompt, settings.max_completion_length, *shape)
        )

    return plan


def settings_for(folder, **flags):
    return GrpoSettings(model=str(folder), dataset="rows.jsonl", **flags)


def least_budget(refusal):
    return float(re.search(r"needs at least ([\d.]+) GB", str(refusal.value))[1])


def size_of(tree):
    return sum(x.nbytes for _, x in tree_flatten(tree))


@pytest.mark.parametrize(
    ("family", "bits", "quantise", "dtype"),
    [
        *((family, None, False, "auto") for family in (*tiny.FAMILIES, tiny.PLAIN_FAMILY)),
        ("qwen3", 4, False, "bfloat16"),
        ("qwen3_moe", None, True, "auto"),
    ],
)
def test_the_config_alone_gives_the_loaded_models_sizes(tmp_path, family, bits, quantise, dtype):
    folder = tiny.checkpoint(family, bits=bits)
    shutil.copy(folder / "config.json", tmp_path)
    settings = settings_for(folder, dtype=dtype)
    sizes = ModelShape.read(tmp_path, settings, quantise)
    policy = load_policy(folder, settings, quantise)
    assert sizes.weight_bytes == size_of(policy.model.parameters())
    assert sizes.is_packed == (family != tiny.PLAIN_FAMILY)
    policy.add_lora(4, 8, None, 0)
    assert 4 * sizes.lora_parameters == sum(x.size for x in policy.weights.values())


@pytest.mark.parametrize(("family", "bits"), [("qwen3", None), ("qwen2", 4), ("qwen3_5", 8)])
@pytest.mark.usefixtures("on_cpu")  # a GPU's cache is rounded up to pages
def test_a_token_costs_what_the_cache_stores(family, bits):
    folder = tiny.checkpoint(family)
    settings = settings_for(folder, grpo_kv_bits=bits)
    network, stored = load_policy(folder, settings).network, []
    for length in (4, 8):
        runner, prefix = ModelRunner(network, bits), Prefix(Prompt(tuple(range(length)), ""))
        runner.begin(prefix)
        runner.prefill([(prefix, length)])
        stored.append(runner.nbytes)
    plan = plan_memory(folder, settings, BatchShape(8, 8, 2, 1))
    assert plan.rollout.token_bytes == {None: (stored[1] - stored[0]) / 4}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.usefixtures("on_cpu")
def test_a_training_pass_takes_about_what_is_planned(recompute):
    folder = tiny.checkpoint("qwen3", num_hidden_layers=4)
    policy = load_policy(folder, settings_for(folder))
    policy.add_lora(16, 32, None, 0)
    prompt = tuple(range(32))
    turns = [Turn(prompt, (row,) * 32, ()) for row in range(8)]
    pack = Pack([(Group(Problem(""), Prompt(prompt, ""), ()), turns)])

    def loss(weights):
        policy.set_weights(weights)
        return policy.logprobs(pack, 1.0, differentiable=True, recompute=recompute)[0].sum()

    mx.synchronize()
    before, limit = mx.get_active_memory(), mx.set_memory_limit(1)  # so that MLX does not run ahead
    try:
        mx.reset_peak_memory()
        mx.eval(cpu.value_and_grad(loss, policy.weights))
    finally:
        mx.set_memory_limit(limit)
    sizes = ModelShape.read(folder, settings_for(folder))
    learning = UpdateCost(sizes, BatchShape(32, 32, 8, 1), 16 * sizes.lora_parameters, 16, False, 1)
    planned = learning.training_pass(32 + 8 * 32, recompute)
    assert 0.4 < (mx.get_peak_memory() - before) / planned <= 1


@pytest.mark.parametrize(
    "flags",
    [
        {"reasoning_rewards": True},
        {"algorithm": "dapo"},
        {"speculative": True},
        {"model": VISION, "vlm": True, "max_image_size": 512, "prompt": 512},
        {"prompt": 2048},
        {"kind": EvalSettings},
        {"kind": ServeSettings, "prompt": 8192},
    ],
)
def test_default_flags_fit_a_16_gb_mac(on_a_mac, flags):
    before = mx.get_active_memory()
    plan = on_a_mac(**flags)
    assert plan.peak_bytes <= plan.budget_bytes == MAC_16_GB * 1e9
    assert plan.num_seqs >= 4
    assert mx.get_active_memory() - before < 1e6


def test_scores_are_counted_where_mlx_does_not_fuse_attention(on_a_mac, monkeypatch):
    fused = on_a_mac()
    monkeypatch.setattr(causal, "has_fused_backward", lambda *shape: False)
    assert on_a_mac().micro_batch_tokens < fused.micro_batch_tokens


def test_mlx_fuses_attention_on_a_gpu_only():
    assert causal.has_fused_backward(1024, 1280, 128, 2) == device.on_gpu()


def test_real_shapes_give_the_published_parameter_counts(on_a_mac, tmp_path):
    assert on_a_mac().parts["weights"] == pytest.approx(2 * 0.596e9, rel=0.01)
    text = on_a_mac(VISION, vlm=True).parts["weights"]
    tower = VisionShape.read(tmp_path, ModelShape.read(tmp_path, settings_for(tmp_path)), 336)
    assert text + tower.weight_bytes == pytest.approx(2 * 2.21e9, rel=0.01)


def test_ample_budgets_give_one_plan(on_a_mac):
    assert replace(on_a_mac(max_memory=40), budget_bytes=400e9) == on_a_mac(max_memory=400)


def test_less_memory_means_fewer_rows_and_smaller_passes(on_a_mac):
    plans = [on_a_mac(max_memory=gb, max_completion_length=512) for gb in (12, 7, 4)]
    assert all(plan.peak_bytes <= plan.budget_bytes for plan in plans)
    assert plans[0].num_seqs == 32 > plans[2].num_seqs
    assert plans[0].rollout.kv_bytes > plans[2].rollout.kv_bytes
    assert plans[0].micro_batch_tokens > plans[1].micro_batch_tokens
    assert [plan.recompute for plan in plans] == [False, False, True]


@pytest.mark.parametrize("kind", [GrpoSettings, EvalSettings, TrainSettings])
def test_mlx_can_queue_work_where_the_weights_nearly_fill_the_budget(on_a_mac, kind):
    flags = {"model": "Qwen/Qwen3-8B", "kind": kind, "max_completion_length": 256}
    with pytest.raises(InputError) as refusal:
        on_a_mac(max_memory=1, **flags)
    plan = on_a_mac(max_memory=least_budget(refusal), **flags)
    held = plan.parts["weights"] + plan.parts.get("training_state", 0)
    kv = plan.rollout.kv_bytes if plan.num_seqs else 0
    assert plan.queue_limit_bytes >= held + max(kv, plan.parts.get("training_pass", 0) / 2)
    assert plan.queue_limit_bytes < plan.budget_bytes - plan.parts["process"]


def test_checkpointing_is_chosen_where_running_a_long_prompt_again_costs_more(on_a_mac):
    flags = {"prompt": 1024, "max_completion_length": 128, "max_memory": 5.6}
    without = on_a_mac(gradient_checkpointing="off", **flags)
    assert without.micro_batch_tokens < 1024 + 4 * 128
    assert on_a_mac(**flags).recompute


def test_fewer_logits_at_once_are_the_last_resort(on_a_mac):
    plans = [on_a_mac(max_memory=gb, max_completion_length=128) for gb in (12, 3.1, 2.75, 2.25)]
    assert all(plan.peak_bytes <= plan.budget_bytes for plan in plans)
    assert [plan.recompute for plan in plans] == [False, True, True, True]
    assert [plan.logit_rows for plan in plans] == [128, 128, 64, 32]


def test_each_train_mode_is_counted(on_a_mac):
    lora, qlora, full = (
        on_a_mac(train_mode=mode, max_memory=48).parts for mode in ("lora", "qlora", "full")
    )
    assert qlora["weights"] / lora["weights"] == pytest.approx(4.5 / 16, rel=0.01)
    assert full["training_state"] == 6 * full["weights"]  # three float32s for each bfloat16
    several = on_a_mac(train_mode="full", max_memory=48, updates_per_step=2, beta=0.1).parts
    assert several["optimiser_step"] - full["optimiser_step"] == full["training_state"]
    assert several["reference"] == full["weights"]


def test_a_command_pays_only_for_what_it_does(on_a_mac):
    assert {"training_state", "history"}.isdisjoint(on_a_mac(kind=EvalSettings).parts)
    assert "rollout" not in on_a_mac(kind=TrainSettings).parts
    assert "rollout" in on_a_mac(kind=TrainSettings, eval_dataset="test.jsonl").parts
    assert on_a_mac(kind=ServeSettings).rollout.prefix_cache_bytes > 0


def test_a_server_leaves_room_for_a_requests_own_top_p(on_a_mac):
    assert on_a_mac(kind=ServeSettings) == on_a_mac(kind=ServeSettings, top_p=0.9)
    assert on_a_mac().parts["rollout"] < on_a_mac(top_p=0.9).parts["rollout"]


def test_an_adapter_keeps_its_rank_and_other_models_are_counted(tmp_path):
    folder, work = tiny.checkpoint("qwen3"), BatchShape(16, 16, 4, 2)
    policy = load_policy(folder, settings_for(folder))
    weights = size_of(policy.model.parameters())
    policy.add_lora(2, 4, "q_proj", 0)
    write_adapter(tmp_path / "adapter", Adapter(policy.weights, 2.0), "tiny", 2)
    judge = shutil.copytree(folder, tmp_path / "judge")
    config = json.loads((judge / "config.json").read_text())
    config["architectures"] = ["Qwen3ForSequenceClassification"]
    (judge / "config.json").write_text(json.dumps(config))
    others = {"draft_model": str(folder), "reward_model": str(judge)}

    alone = plan_memory(folder, settings_for(folder), work)
    plan = plan_memory(folder, settings_for(folder, adapter=tmp_path / "adapter", **others), work)
    assert plan.parts["training_state"] == 3 * size_of(policy.weights)
    assert plan.parts["draft_model"] == weights < plan.parts["reward_model"]
    assert plan.rollout.token_bytes[None] == 2 * alone.rollout.token_bytes[None]
    assert plan.rollout.seq_bytes == 4 * alone.rollout.seq_bytes  # three drafted tokens


@pytest.mark.parametrize(
    ("flags", "remedy", "mended"),
    [
        (
            {"kind": ServeSettings, "prompt": 8192, "max_memory": 4},
            "--quantise",
            {"quantise": True},
        ),
        ({"train_mode": "full"}, "--train-mode lora", {"train_mode": "lora"}),
        ({"model": "Qwen/Qwen3-8B"}, "--train-mode qlora", {"train_mode": "qlora"}),
        (
            {"gradient_checkpointing": "off", "max_memory": 4},
            "--gradient-checkpointing auto",
            {"gradient_checkpointing": "auto"},
        ),
    ],
)
def test_what_cannot_fit_is_refused_with_a_remedy_that_works(on_a_mac, flags, remedy, mended):
    with pytest.raises(InputError, match=rf"In GB: .*weights \d.*Try .*{remedy}") as refusal:
        on_a_mac(**flags)
    needed = least_budget(refusal)
    assert on_a_mac(**flags | {"max_memory": needed}).peak_bytes <= needed * 1e9
    assert on_a_mac(**flags | mended).num_seqs


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "abacus"}')
    with pytest.raises(InputError, match=r"cannot load .*abacus"):
        plan_memory(tmp_path, settings_for(tmp_path), BatchShape(8, 8, 2, 1))


@pytest.mark.parametrize("memory", [8, 16, 64])
def test_a_recipe_states_the_plan_for_its_longest_prompt(on_a_mac, memory):
    path = EXAMPLES / f"mac-{memory}gb.toml"
    recipe = resolve(GrpoSettings, {"dataset": "rows.jsonl"}, path)
    facts = on_a_mac(prompt=recipe.max_seq_len, **recipe.model_dump(exclude_unset=True)).facts()
    assert (
        f"# Calculated, not measured: a peak of {facts['peak_gb']:.1f} GB, "
        f"{facts['weights_gb']:.1f} GB of it weights.\n"
        f"# {facts['rollout_rows']} sequences are sampled at once; a micro-batch has "
        f"{facts['micro_batch_tokens']} tokens, "
        f"{'with' if facts['gradient_checkpointing'] else 'without'} checkpointing.\n"
    ) in path.read_text()


@pytest.mark.parametrize("model", CONFIGS)
def test_the_docs_state_each_models_least_budget(on_a_mac, model):
    flags = {"vlm": True, "max_image_size": 512, "prompt": 512} if model == VISION else {}
    cells = []
    for mode in ("lora", "qlora", "full"):
        with pytest.raises(InputError) as refusal:
            on_a_mac(model, train_mode=mode, max_memory=0.1, **flags)
        cells.append(f"{least_budget(refusal):.1f}")
    assert f"| {' | '.join(cells)} |" in (EXAMPLES.parent / "docs" / "memory.md").read_text()


def test_a_run_computes_no_more_logits_at_once_than_its_plan_says(tmp_path, monkeypatch):
    sizes, real = [], head.token_logprobs

    def watched(logits, *others):
        sizes.append(len(logits))
        return real(logits, *others)

    load_policy(runs.model(), ModelSettings(model="tiny"))  # so that its trial is over
    monkeypatch.setattr(head, "token_logprobs", watched)
    monkeypatch.setattr("pmetal.memory.plan._LOGIT_ROWS", (5,))
    runs.use_reward(monkeypatch, runs.first)
    runs.start(tmp_path, max_steps=2, beta=0.1)
    assert max(sizes) == 5


@pytest.mark.slow
def test_a_mac_plans_for_the_states_that_the_delta_rules_kernel_stores(tmp_path, monkeypatch):
    config = real_configs.CONFIGS["Qwen3.5-4B"] | {"quantization": {"bits": 4, "group_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = settings_for(tmp_path, max_memory=MAC_16_GB, dtype="bfloat16")
    workload = describe_workload(tmp_path, settings, BatchShape(2048, 1024, 8, 4), None)
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    assert gated_delta.MOST_STORED == 1024 * 32 * 128 * 128 * 4
    assert fit_or_refuse(workload, settings).num_seqs == 32
    short = replace(workload.update, batch=BatchShape(256, 1024, 8, 4))
    assert short.training_pass(256 + 1024, recompute=True) > 2 * gated_delta.MOST_STORED


@pytest.fixture
def in_4_bits(on_a_mac, monkeypatch):
    """Plans a published shape, with none of the kernels that a Mac may lack."""
    monkeypatch.setattr(causal, "has_fused_backward", lambda _q, _k, size, _width: size <= 128)
    monkeypatch.setattr(gated_delta, "has_kernel", lambda *heads: False)

    def plan(model):
        quantised = real_configs.CONFIGS[model] | {"quantization": {"bits": 4, "group_size": 64}}
        monkeypatch.setitem(CONFIGS, model, quantised)
        return on_a_mac(model, dtype="bfloat16")

    return plan


@pytest.mark.parametrize("model", ["Qwen3.5-4B", "Gemma-4-E2B", "SmolLM3-3B"])
def test_this_years_models_sample_a_whole_default_step_on_a_16_gb_mac(in_4_bits, model):
    plan = in_4_bits(model)
    assert plan.num_seqs == 32 and plan.peak_bytes <= MAC_16_GB * 1e9


def test_gemma_4_stores_neither_shared_kv_nor_more_than_a_window(in_4_bits):
    sliding, full = 12 * 2 * 256 * 2, 3 * 2 * 512 * 2  # layers, K and V, a head, bytes
    assert in_4_bits("Gemma-4-E2B").rollout.token_bytes == {512: sliding, None: full}

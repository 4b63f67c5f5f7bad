"""The real llama.cpp gives an export the token ids, prompts and log-probs that pmetal does."""

import shutil
import unicodedata

import numpy as np
import pytest

import pmetal
from pmetal.config.sections import ModelSettings, PromptSettings
from pmetal.export.export import export_run
from pmetal.models import hub
from pmetal.models.adapter_import import read_adapter
from pmetal.models.chat import Chat
from pmetal.models.instructions import ASK_FOR_BOX
from pmetal.models.loading import load_policy
from tests.export.gguf import bases
from tests.export.gguf.bases import AWKWARD, TURNS, base_model, make_run
from tests.export.gguf.servers import llama_server, needs
from tests.tiny_templates import DIALECTS

pytestmark = [pytest.mark.slow, needs("llama-server")]

IDS = list(b"Twelve times 31 is 372, and twelve times 32 is")  # longer than any window
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "tie_word_embeddings": False}),
    "mistral": ("mistral", {"sliding_window": None}),
    "ministral3": ("mistral3", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "qwen2": ("qwen2", {}),
    "qwen3_yarn": ("qwen3", {"rope_scaling": YARN | ORIGINAL}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "gemma3": ("gemma3", {"num_hidden_layers": 6, "sliding_window_pattern": 6}),
    "gemma3_text": ("gemma3_text", {}),
    "gemma4": ("gemma4", {"final_logit_softcapping": 3.0}),
    "gemma4_moe": ("gemma4_moe", {"final_logit_softcapping": 3.0}),
}
NO_SYSTEM_ROLE = DIALECTS["gemma2"].template
WRITES_BOS = "{{ bos_token }}" + DIALECTS["qwen2"].template + "\n"  # of which Qwen has none


def error(server, ours, ids=IDS):
    """The largest difference in the log-probs of llama.cpp's ten likeliest tokens."""
    theirs, expected = server.top_logprobs(ids), ours(ids)
    assert len(theirs) == 10
    best = np.sort(expected)[::-1][:10]
    by_token = np.array(list(theirs.values())) - expected[list(theirs)]
    return max(abs(by_token).max(), abs(np.array(list(theirs.values())) - best).max())


@pytest.mark.parametrize(("family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_each_family_gives_our_logprobs_fused_and_as_an_adapter(tmp_path, family, config):
    base, run = base_model(tmp_path / "base", family, **config), tmp_path / "run"
    ours = make_run(run, base)
    for name, source, format in (("fused", run, "gguf"), ("lora", run, "gguf-lora")):
        assert export_run(source, format, tmp_path / name).update_kept > 0.9999
    export_run(base, "gguf", tmp_path / "plain")
    with llama_server(tmp_path / "fused/model.gguf") as server:
        assert error(server, ours) < 1e-3
    adapter = ("--lora", tmp_path / "lora/adapter.gguf")
    with llama_server(tmp_path / "plain/model.gguf", *adapter) as server:
        assert error(server, ours) < 1e-3
        server.client.post("/lora-adapters", json=[{"id": 0, "scale": 0}])
        assert error(server, ours) > 0.01


@pytest.mark.parametrize(
    ("config", "settings"), [({"bits": 4}, {}), ({"dtype": "bfloat16"}, {"train_mode": "qlora"})]
)
def test_a_quantised_base_goes_in_as_training_saw_it(tmp_path, config, settings):
    ours = make_run(
        tmp_path / "run", base_model(tmp_path / "base", "qwen3_5", **config), **settings
    )
    export_run(tmp_path / "run", "gguf", tmp_path / "out")
    with llama_server(tmp_path / "out/model.gguf") as server:
        assert error(server, ours) < 1e-3


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe"])
@pytest.mark.parametrize(
    ("options", "most"),
    [({"dtype": "float16"}, 0.01), ({"dtype": "bfloat16"}, 0.05), ({"quantise": "q8_0"}, 0.1)],
)
def test_smaller_types_run(tmp_path, family, options, most):
    ours = make_run(tmp_path / "run", base_model(tmp_path / "base", family))
    export_run(tmp_path / "run", "gguf", tmp_path / "out", **options)
    with llama_server(tmp_path / "out/model.gguf") as server:
        assert error(server, ours) < most


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *((kind, "llama") for kind in bases.BYTE_LEVEL + bases.SENTENCEPIECE),
        ("gemma", "gemma4_text"),
    ],
)
def test_each_kind_of_tokenizer_gives_its_ids_and_its_text(tmp_path, kind, family):
    base = bases.with_tokenizer(tmp_path / "base", kind, family)
    export_run(base, "gguf", tmp_path / "out")
    chat = Chat.load(base, PromptSettings())
    stop = chat.tokenizer.eos_token
    with llama_server(tmp_path / "out/model.gguf") as server:
        for text in (*AWKWARD, "▒", "unseen: 𝔘 ñ 9081", f"a{stop} b\n{stop}{stop}c"):
            if kind == "tekken":  # llama.cpp 9222 parts a letter from its combining marks
                text = "".join(c for c in text if not unicodedata.category(c).startswith("M"))
            text = stop + text  # as in a chat, where no text is first
            assert server.ids(text) == chat.tokenizer.encode(text)
            spelled = server.post("/detokenize", tokens=chat.vocabulary.encode(text))["content"]
            assert spelled == chat.vocabulary.decode(chat.vocabulary.encode(text))
        assert server.prompt_ids(TURNS) == list(chat.render_messages(TURNS).ids)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"instruction": ASK_FOR_BOX}),
        ("qwen3_5", {"reasoning_rewards": True, "system_prompt": ""}),
        ("gemma4", {"thinking": True, "instruction": "Give one label: a, b."}),
        ("llama", {"system_prompt": 'It\'s "{{ 1 }}" -%} {# \\n\\ \r\n\t🙂\u00a0"""\nFROM x'}),
        ("qwen3", {"reasoning_rewards": True, "instruction": "Say 'a'.", "system_prompt": "Hi."}),
        ("gemma3_text", {"instruction": "Give one label: a, b.", "template": NO_SYSTEM_ROLE}),
        ("llama", {"chat_template": "none", "system_prompt": "Add."}),
        ("gemma3_text", {"instruction": ASK_FOR_BOX, "template": NO_SYSTEM_ROLE}),
        ("qwen2", {"template": {"default": WRITES_BOS, "tool_use": "{{ tools | tojson }}"}}),
    ],
)
def test_the_template_gives_the_prompts_of_training(tmp_path, family, settings):
    base, settings = base_model(tmp_path / "base", family), dict(settings)
    make_run(tmp_path / "run", base, **settings)
    export_run(tmp_path / "run", "gguf", tmp_path / "out")
    options = {"instruction": settings.pop("instruction", "")}
    options["saved_template"] = settings.pop("template", None)
    chat = Chat.load(base, PromptSettings(**settings), **options)
    own = [{"role": "system", "content": "Be brief."}, *TURNS]
    with llama_server(tmp_path / "out/model.gguf") as server:
        for messages in (TURNS[:1], TURNS, own):
            expected = chat.render_messages(chat.instruct(messages))
            assert server.prompt_ids(messages) == list(expected.ids)


def test_every_stop_token_stops_it(tmp_path):
    """Neither of the last two has a name that llama.cpp would know by itself."""
    base = base_model(tmp_path / "base", "llama")
    tokenizer = Chat.load(base, PromptSettings()).tokenizer
    names = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
    stops = tokenizer.convert_tokens_to_ids(names)
    bases.edit(base / "generation_config.json", eos_token_id=stops)
    export_run(base, "gguf", tmp_path / "out")
    with llama_server(tmp_path / "out/model.gguf") as server:
        for token in (*stops, tokenizer.bos_token_id):
            reply = server.post("/completion", prompt="a", n_predict=3, logit_bias=[[token, 1000]])
            assert reply["stop_type"] == ("eos" if token in stops else "limit")


def test_a_trained_smollm2_gives_our_ids_and_logprobs_fused_and_as_an_adapter(tmp_path):
    name, run = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "run"
    rows = [{"problem": f"What is {n} + {n}?", "solution": str(2 * n)} for n in (12, 34)]
    pmetal.train(model=name, dataset=rows, output=run, max_steps=2, learning_rate=1e-3)
    base = hub.locate(name)
    policy = load_policy(base, ModelSettings(model=name, dtype="float32"))
    policy.load_adapter(read_adapter(run))
    chat = Chat.load(base, PromptSettings())
    ids = chat.render_messages(chat.instruct(TURNS)).ids
    expected = bases.next_logprobs(policy.model, ids)

    export_run(run, "gguf", tmp_path / "fused")
    with llama_server(tmp_path / "fused/model.gguf") as server:
        assert [server.ids(text) for text in AWKWARD] == list(map(chat.tokenizer.encode, AWKWARD))
        assert server.prompt_ids(TURNS) == list(ids)
        assert error(server, lambda _: expected, ids) < 1e-3
    shutil.rmtree(tmp_path / "fused")

    export_run(run, "gguf-lora", tmp_path / "lora")
    export_run(base, "gguf", tmp_path / "plain")
    flags = ["--lora", tmp_path / "lora/adapter.gguf"]
    flags += ["--chat-template-file", tmp_path / "lora/chat_template.jinja"]
    with llama_server(tmp_path / "plain/model.gguf", *flags) as server:
        assert server.prompt_ids(TURNS) == list(ids)
        assert error(server, lambda _: expected, ids) < 1e-3
        server.client.post("/lora-adapters", json=[{"id": 0, "scale": 0}])
        assert error(server, lambda _: expected, ids) > 0.1
    shutil.rmtree(tmp_path / "plain")

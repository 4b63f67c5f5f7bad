"""The real Ollama makes a model from an export's Modelfile, and runs it as pmetal does."""

import subprocess

import numpy as np
import pytest

from pmetal.export.export import export_run
from pmetal.export.gguf.prompting import trained_chat
from pmetal.models.instructions import ASK_FOR_BOX
from pmetal.models.record import read_record
from tests.export.gguf.bases import TURNS, base_model, make_run, with_tokenizer
from tests.export.gguf.servers import needs, ollama_server
from tests.programs import from_conda

pytestmark = [pytest.mark.slow, needs("ollama")]

WIDE = {"sliding_window": 256}  # Ollama 0.24 attends to one token more than the window
# As in every real Gemma 3. Ollama reads neither of the last two.
GEMMA3 = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_local_base_freq": 1e4}
OPTIONS = {"num_predict": 8, "num_thread": 1, "num_ctx": 512, "temperature": 1, "seed": 1}
REQUEST = {"model": "tiny", "stream": False, "options": OPTIONS}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as started:
        yield started


def create(ollama, folder, base, **settings):
    """Returns the trained chat, and a function from ids to pmetal's next log-probs."""
    ours = make_run(folder / "run", base, **settings)
    export_run(folder / "run", "gguf", folder / "out")
    command = [from_conda("ollama"), "create", "tiny", "-f", folder / "out/Modelfile"]
    subprocess.run(command, env=ollama[1], check=True, capture_output=True)
    return trained_chat(base, read_record(folder / "run"), False), ours


@pytest.mark.parametrize(
    ("family", "system", "shown"),
    [
        ("qwen3", ' Say "{{ .Prompt }}" \\n\n\n# no comment\r\nFROM x\t🙂 """a""" "', "same"),
        ("llama", "This template trims.\n", "This template trims."),
        ("qwen2", 'Quote:\n"""\nPARAMETER seed 1\nSYSTEM """', None),
        ("qwen2", "no\u00a0break, 👩\u200d👧 and \U000e0001", None),
    ],
)
def test_any_system_prompt_gives_the_prompts_of_training(tmp_path, ollama, family, system, shown):
    server, base = ollama[0], base_model(tmp_path / "base", family)
    chat, _ = create(ollama, tmp_path, base, system_prompt=system)
    model = server.post("/api/show", model="tiny")
    assert model.get("system") == (system if shown == "same" else shown)
    assert "seed" not in model["parameters"] and chat.tokenizer.eos_token in model["parameters"]
    for messages in (TURNS[:1], TURNS, [{"role": "system", "content": "Be brief."}, *TURNS]):
        expected = chat.render_messages(chat.instruct(messages))
        reply = server.post("/api/chat", messages=messages, _debug_render_only=True, **REQUEST)
        text = expected.text.removeprefix(chat.tokenizer.bos_token or "")
        assert reply["_debug_info"]["rendered_template"] == text


def test_a_tasks_instruction_follows_any_system_prompt_once(tmp_path, ollama):
    base, instruction = base_model(tmp_path / "base", "qwen2"), 'Say "a" or "b".'
    create(ollama, tmp_path, base, instruction=instruction)
    for messages in (TURNS, [{"role": "system", "content": "Be brief."}, *TURNS]):
        reply = ollama[0].post("/api/chat", messages=messages, _debug_render_only=True, **REQUEST)
        assert reply["_debug_info"]["rendered_template"].count(instruction) == 1


@pytest.mark.parametrize(
    ("family", "kind", "config"),
    [
        ("llama", "llama3", {}),
        ("qwen3", "qwen2", {}),
        ("qwen3_moe", "qwen2", {}),
        ("qwen3_5", "qwen3_5", {}),
        ("gemma3_text", "gemma", GEMMA3 | WIDE),
        ("gemma4_text", "gemma", {"final_logit_softcapping": 3.0} | WIDE),
    ],
)
def test_it_gives_our_logprobs(tmp_path, ollama, family, kind, config):
    base = with_tokenizer(tmp_path / "base", kind, family, **config)
    chat, ours = create(ollama, tmp_path, base, system_prompt=ASK_FOR_BOX)
    prompt = chat.render_messages(chat.instruct(TURNS))
    text = prompt.text.removeprefix(chat.tokenizer.bos_token or "")
    reply = ollama[0].post(
        "/api/generate", prompt=text, raw=True, logprobs=True, top_logprobs=10, **REQUEST
    )
    assert reply["prompt_eval_count"] == len(prompt.ids)
    theirs = [token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]]
    np.testing.assert_allclose(theirs, np.sort(ours(prompt.ids))[::-1][:10], atol=5e-3)

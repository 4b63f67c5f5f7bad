"""Runs llama.cpp's and Ollama's servers on the loopback address, with local files only."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time

import httpx
import pytest

from tests.programs import from_conda

# A float32 KV cache and plain attention, so that only the weights can make a difference.
_EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", 0, "--device", "none")
_SMALL = ("-c", 1024, "-np", 1, "-t", 1, "--no-warmup", "--offline", "--no-webui", "--fit", "off")


def needs(program):
    reason = f"{program} is not installed. `make llama.cpp ollama` installs it, with micromamba"
    return pytest.mark.skipif(not from_conda(program), reason=reason)


class Server:
    def __init__(self, client):
        self.client = client

    def post(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()


class LlamaServer(Server):
    def ids(self, text):
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def prompt_ids(self, messages, **request):
        return self.ids(self.post("/apply-template", messages=messages, **request)["prompt"])

    def top_logprobs(self, ids):
        reply = self.post("/completion", prompt=list(ids), n_predict=1, n_probs=10, **_ANY_TEXT)
        return {t["id"]: t["logprob"] for t in reply["completion_probabilities"][0]["top_logprobs"]}


# The server reports nothing for a token that is not text, so it is made to sample a letter.
_ANY_TEXT = {"logit_bias": [["a", 1000]], "cache_prompt": False}


@contextlib.contextmanager
def llama_server(model, *flags):
    port = _free_port()
    command = ["-m", model, "--host", "127.0.0.1", "--port", port, *_EXACT, *_SMALL, *flags]
    with _serving([from_conda("llama-server"), *command], {}, port, "/health") as client:
        yield LlamaServer(client)


@contextlib.contextmanager
def ollama_server(home):
    """Yields the server, and the environment in which the `ollama` command finds it."""
    port = _free_port()
    own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    own |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_FLASH_ATTENTION": "0"}
    with _serving([from_conda("ollama"), "serve"], own, port, "/") as client:
        yield Server(client), os.environ | own


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _serving(command, variables, port, ready):
    environment = os.environ | {"MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"} | variables
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(map(str, command), env=environment, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _answers(client, ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(log.read()[-3000:])
                time.sleep(0.03)
            yield client
        finally:
            process.terminate()


def _answers(client, path):
    try:
        return client.get(path).status_code == 200
    except httpx.TransportError:
        return False

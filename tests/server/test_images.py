"""Tests images in requests to `pmetal serve`, with OpenAI's client and the real engine."""

import base64
import io
import select
import socket

import openai
import pytest
from PIL import Image

from pmetal.commands import serve
from pmetal.config.commands import ServeSettings
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.records import Problem
from pmetal.server.images import MAX_IMAGE_BYTES, MAX_IMAGES
from tests.naive import finish, tiny_engine
from tests.server.scripted import scripted_server
from tests.server.threads import while_serving
from tests.tiny_vision import checkpoint, model_files, picture

PICTURE = picture((56, 56))


@pytest.fixture(scope="module")
def ask():
    settings = ServeSettings(model=str(checkpoint()), vlm=True, port=0, api_key="k", max_requests=2)
    with (
        serve.serving(settings) as (url, engine),
        openai.OpenAI(base_url=url, api_key="k", max_retries=0) as client,
    ):
        yield lambda *urls, **options: while_serving(engine, lambda: send(client, urls, **options))


def send(client, urls, role="user"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": role, "content": [*parts, {"type": "text", "text": "What?"}]}]
    reply = client.chat.completions.create(model="", messages=messages, temperature=0, max_tokens=6)
    return reply.choices[0].message.content


def uri(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def blank(mode, size, format):
    Image.new(mode, size).save(encoded := io.BytesIO(), format)
    return encoded.getvalue()


@pytest.mark.slow
def test_each_image_gets_the_reply_that_a_datasets_row_would(ask):
    files, images = model_files("qwen2_vl"), [PICTURE, picture((56, 56), seed=5)]
    prompts = [files.chat.render(Problem("What?", images=(image,))) for image in images]
    requests = [Request(prompt, 0, 6, SamplingParams(0)) for prompt in prompts]
    seqs = finish(tiny_engine(files.load(), files.chat.stop_ids), requests)
    expected = [files.chat.decode(seq.ids) for seq in seqs]
    assert [ask(uri(image)) for image in images] == expected and expected[0] != expected[1]


def test_a_path_or_a_url_is_never_opened(ask, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PICTURE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/a"):
            with pytest.raises(openai.BadRequestError, match="opens no path or URL"):
                ask(url)
        assert not select.select([listener], [], [], 0)[0]  # no connection is waiting


@pytest.mark.parametrize(
    ("urls", "words"),
    [
        (lambda: ["data:image/png;base64,é!"], "not base64"),
        (lambda: [uri(b"text")], "not a JPEG"),
        (lambda: [uri(PICTURE[:-200])], "cannot be read"),
        (lambda: [uri(blank("1", (70_000, 1), "PNG"))], "side of over"),
        (lambda: [uri(bytes(MAX_IMAGE_BYTES + 1))], "over 10 MiB"),
        (lambda: [uri(PICTURE)] * (MAX_IMAGES + 1), "at most 32"),
    ],
)
def test_a_bad_image_is_a_400_and_never_reaches_the_engine(ask, urls, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(*urls())


def test_only_a_user_sends_images_and_only_to_a_vision_model(ask):
    with pytest.raises(openai.BadRequestError, match="only a user's message"):
        ask(uri(PICTURE), role="system")
    with (
        scripted_server(lambda _: "ok") as (client, _),
        pytest.raises(openai.BadRequestError, match="pass --vlm"),
    ):
        send(client, [uri(PICTURE)])

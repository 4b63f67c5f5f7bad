"""Runs the real Hub client against a local server that follows the Hub's documented API."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from pmetal.errors import InputError

COMMIT = "c" * 40


def shard(*prompts):
    rows = [{"prompt": [{"role": "user", "content": p}], "solution": "$8$"} for p in prompts]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def config(name, *splits):
    files = [{"split": split, "path": f"{name}/{split}-*"} for split in splits]
    return {"config_name": name, "data_files": files}


REPOS = {
    "org/maths": (
        {"configs": [config("easy", "train", "test"), config("hard", "train")]},
        {
            "easy/train-00000-of-00002.parquet": shard("a", "b"),
            "easy/train-00001-of-00002.parquet": shard("c"),
            "easy/test-00000-of-00001.parquet": shard("t", "u"),
            "hard/train-00000-of-00001.parquet": shard("h"),
        },
    ),
    "org/images": (
        None,
        {
            "data/train.jsonl": b'{"problem": "Q", "image": "../a.png"}\n'
            b'{"problem": "Q", "image": "../b.png"}',
            "a.png": b"image a",
            "b.png": b"image b",
        },
    ),
    "org/rooted": (
        None,
        {
            "data/train.jsonl": b'{"problem": "Q", "image": "images/a.png"}\n'
            b'{"problem": "Q", "image": "../../images/a.png"}',
            "images/a.png": b"image a",
        },
    ),
    "org/gated": (None, {"train.jsonl": b""}),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        repo, _, file = path.partition("/datasets/")[2].partition(f"/resolve/{COMMIT}/")
        if self.server.down:
            return self.answer(503)
        if repo not in REPOS:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        card, files = REPOS[repo]
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": repo, "sha": COMMIT, "cardData": card, "siblings": siblings}
            return self.answer(200, body=json.dumps(info).encode())
        if repo == "org/gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            self.server.downloads.append(file)
        etag = f'"{hashlib.sha1(files[file]).hexdigest()}"'
        return self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": etag}, files[file])

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads, server.down = [], False
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def prompts(dataset):
    return "".join(problem.prompt[0]["content"] for problem in dataset.problems)


def test_a_slice_downloads_only_the_shards_that_it_needs(hub, load):
    assert prompts(load("org/maths", dataset_config="easy", split="train[:2]")) == "ab"
    assert hub.downloads == ["easy/train-00000-of-00002.parquet"]
    assert prompts(load("org/maths", dataset_config="easy")) == "abc"
    assert hub.downloads[1:] == ["easy/train-00001-of-00002.parquet"]


def test_the_configuration_is_chosen_by_flag(hub, load):
    assert prompts(load("org/maths", dataset_config="hard")) == "h"
    with pytest.raises(InputError, match=r"\['easy', 'hard'\]\. Choose one with --dataset-config"):
        load("org/maths")
    with pytest.raises(InputError, match="no configuration 'odd'"):
        load("org/maths", dataset_config="odd")


@pytest.mark.parametrize(("source", "kept"), [("org/maths", "tu"), ("org/maths:test[:1]", "t")])
def test_held_out_rows_come_from_the_test_split(hub, load, source, kept):
    assert prompts(load("org/maths", held_out=source, dataset_config="easy")) == kept


def test_only_the_images_of_the_rows_kept_are_downloaded(hub, load):
    [problem] = load("org/images", split="train[1:]").problems
    assert problem.images[0].read_bytes() == b"image b"
    assert hub.downloads == ["data/train.jsonl", "b.png"]


def test_an_image_path_may_start_at_the_repositorys_root_but_not_leave_it(hub, load):
    dataset = load("org/rooted", skip_bad_rows=True)
    assert [problem.images[0].read_bytes() for problem in dataset.problems] == [b"image a"]
    assert (dataset.skipped, dataset.split) == (1, "train")


def test_a_snapshot_in_the_hubs_cache_loads_as_a_folder(hub, load):
    image = load("org/images").problems[0].images[0]
    assert image.is_symlink()
    assert load(image.parent).problems[0].images[0].read_bytes() == b"image a"


def test_a_cached_dataset_loads_when_the_hub_is_down(hub, load):
    online = load("org/maths", dataset_config="easy")
    hub.down = True
    assert load("org/maths", dataset_config="easy") == online
    with pytest.raises(InputError, match="the Hub cannot be reached"):
        load("org/images")


@pytest.mark.parametrize(
    ("repo", "message"), [("org/gated", "is gated"), ("org/absent", "no dataset on the Hub")]
)
def test_each_access_error_has_its_own_message(hub, load, repo, message):
    with pytest.raises(InputError, match=message):
        load(repo)

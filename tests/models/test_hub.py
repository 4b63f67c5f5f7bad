import json
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import load_file, save

from pmetal.errors import InputError
from pmetal.models.hub import locate, weight_bytes
from tests import tiny
from tests.models.hub_server import serving

MODEL = "owner/tiny"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture(params=[True, False], ids=["listed", "listing-404"])
def hub(request, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.lists = request.param
        hub.add(MODEL, tiny.checkpoint())
        yield hub


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.checkpoint(), tmp_path / "model")


def tensors():
    return load_file(tiny.checkpoint() / "model.safetensors")


def shard(files):
    items = list(tensors().items())
    del files["model.safetensors"]
    files.update({name: save(dict(items[i::2])) for i, name in enumerate(SHARDS)})
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for _, tensor in items)},
        "weight_map": {name: SHARDS[i % 2] for i, (name, _) in enumerate(items)},
    }
    files["model.safetensors.index.json"] = json.dumps(index).encode()


@pytest.mark.parametrize("sharded", [False, True])
def test_weights_are_sized_first_and_fetched_only_when_asked_for(hub, sharded):
    if sharded:
        shard(hub.repos[MODEL])
    wanted = dict(hub.repos[MODEL])
    hub.repos[MODEL] |= {"pytorch_model.bin": b"x", "modeling.py": b"x", "onnx/config.json": b"x"}
    size = sum(tensor.nbytes for tensor in tensors().values())

    small = locate(MODEL, weights=False)
    assert size <= weight_bytes(MODEL, small) < 1.01 * size
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]

    assert locate(MODEL) == small
    assert {file.name: file.read_bytes() for file in small.iterdir()} == wanted
    assert sorted(hub.downloads) == sorted(wanted)
    assert weight_bytes(MODEL, small) == size


def test_a_partly_filled_cache_is_completed(hub):
    shard(hub.repos[MODEL])
    folder = locate(MODEL)
    for name in (SHARDS[1], "generation_config.json"):
        (folder / name).unlink()
    assert {file.name for file in locate(MODEL).iterdir()} == set(hub.repos[MODEL])


@pytest.mark.parametrize("outage", ["no network", "offline mode"])
def test_only_a_whole_cached_model_works_offline(hub, monkeypatch, outage):
    hub.add("owner/half", tiny.checkpoint())
    whole, half = locate(MODEL), locate("owner/half", weights=False)
    if outage == "no network":
        hub.stop()
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL) == whole
    assert weight_bytes("owner/half", half) is None
    for model in ("owner/half", "owner/unseen"):
        with pytest.raises(InputError, match="Cannot reach the Hub"):
            locate(model)


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_absent(hub, monkeypatch, name):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    hub.repos[MODEL]["chat_template.jinja"] = b"{{ messages }}"
    for other in hub.repos[MODEL].keys() - {name}:
        hf_hub_download(MODEL, other)
    hub.statuses[name] = 503
    with pytest.raises(InputError, match=f"HTTP 503.*lacks {name}"):
        locate(MODEL, weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"lacks {name}"):
        locate(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.statuses.clear()
    assert (locate(MODEL) / name).exists()


def test_a_cache_that_another_program_filled_needs_its_template(hub, monkeypatch):
    files = hub.add("owner/split", tiny.checkpoint())
    files |= {"tokenizer_config.json": b"{}", "chat_template.jinja": b"{{ messages }}"}
    for name in hub.repos[MODEL]:
        hf_hub_download(MODEL, name)
        hf_hub_download("owner/split", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL).is_dir()
    with pytest.raises(InputError, match="lacks chat_template"):
        locate("owner/split")


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors", "LICENSE", "chat_template.jinja"]
)
def test_a_link_out_of_the_folder_is_refused(tmp_path, folder, name):
    (folder / name).touch()
    (folder / name).symlink_to((folder / name).rename(tmp_path / "private"))
    with pytest.raises(InputError, match=f"{name} in .* outside that folder"):
        locate(str(folder))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"model_type": "novel", "model_file": "../private"}),
        ("model.safetensors.index.json", {"weight_map": {"a": "../private"}}),
        ("tokenizer_config.json", {"vocab_file": "../private"}),
    ],
)
def test_a_file_that_names_an_outside_path_is_refused(tmp_path, folder, name, content):
    (tmp_path / "private").touch()
    (folder / name).write_text(json.dumps(content))
    with pytest.raises(InputError, match="outside that folder"):
        locate(str(folder), trust_remote_code=True)


def test_links_to_a_folder_within_it_or_to_the_hubs_blobs_are_followed(tmp_path, folder, hub):
    (folder / "LICENSE").symlink_to("config.json")
    (tmp_path / "link").symlink_to(folder)
    snapshot = locate(MODEL)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").symlink_to(snapshot / "tokenizer.json")
    moved = shutil.copytree(tmp_path / "cache", tmp_path / "moved", symlinks=True)
    for model in (tmp_path / "link", moved / snapshot.relative_to(tmp_path / "cache")):
        assert locate(str(model)) == model


def test_each_refusal_has_its_own_message(hub):
    hub.add("owner/gated", tiny.checkpoint())
    hub.gated.add("owner/gated")
    pickled = hub.add("owner/pickled", tiny.checkpoint())
    pickled["pytorch_model.bin"] = pickled.pop("model.safetensors")
    for name, message in {"gated": "is gated", "lost": "no model of", "pickled": "pickled"}.items():
        with pytest.raises(InputError, match=message):
            locate(f"owner/{name}", weights=False)
    assert "pytorch_model.bin" not in hub.downloads


def test_a_models_own_code_is_fetched_only_when_trusted(hub):
    config = {"model_type": "novel", "model_file": "novel.py"}
    hub.repos[MODEL] |= {"config.json": json.dumps(config).encode(), "novel.py": b"pass"}
    with pytest.raises(InputError, match="--trust-remote-code"):
        locate(MODEL)
    assert not {"novel.py", "model.safetensors"} & set(hub.downloads)
    assert (locate(MODEL, trust_remote_code=True) / "novel.py").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("config.json", "other.json", "is not a model"),
        ("config.json", "adapter_config.json", "--adapter"),
        ("config.json", "model.gguf", "GGUF"),
        ("tokenizer.json", "other.json", "no tokenizer"),
        ("model.safetensors", "other", "has no weights"),
        ("model.safetensors", "pytorch_model.bin", "pickled"),
        ("model.safetensors", SHARDS[0], f"lacks {SHARDS[1]}"),
    ],
)
def test_a_folder_says_what_it_lacks(folder, old, new, message):
    assert locate(str(folder)) == folder
    (folder / old).rename(folder / new)
    with pytest.raises(InputError, match=message):
        locate(str(folder), weights=False)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        locate(str(folder))


@pytest.mark.parametrize("model", ["./nowhere", "/no/such/model", "a/b/c", "two words"])
def test_a_mistyped_path_is_not_taken_for_a_hub_id(model):
    with pytest.raises(InputError, match="nor is that a Hub id"):
        locate(model)

import pytest

from pmetal.config.sections import DataSettings
from pmetal.data.dataset import load_dataset


@pytest.fixture
def load():
    def load(source, held_out=None, **flags):
        dataset = source if isinstance(source, list) else str(source)
        return load_dataset(DataSettings(dataset=dataset, **flags), held_out=held_out)

    return load


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save

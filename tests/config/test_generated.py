import pytest

from docs.generate import FILES, REMEDY, ROOT


@pytest.mark.parametrize("path", FILES)
def test_a_generated_file_matches_the_settings(path):
    is_fresh = (ROOT / path).read_text(encoding="utf-8") == FILES[path]()
    assert is_fresh, f"{path} is stale. Run `{REMEDY}`."

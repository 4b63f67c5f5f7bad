import pytest

from pmetal.rewards.tasks.replies import code_blocks


@pytest.mark.parametrize(
    "form",
    [
        "`{}`",
        "```sql {}```",
        "In a ```sql block:\n```sql\n{}\n```",
        "It is: ```sql {}\n```",
        "~~~sql\n{}\n~~~",
        '```sql title="a"\n{}\n```',
    ],
)
@pytest.mark.parametrize("code", ["SELECT a FROM t", "SELECT a\nFROM t"])
def test_code_is_found_however_it_is_fenced(form, code):
    assert [block.strip() for block in code_blocks(form.format(code), ["sql"])] == [code]

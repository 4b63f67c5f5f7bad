import json

import pytest

from pmetal.data.latex import restore_latex


def damaged(text):
    """Returns what Python reads if the text is typed as a string with single backslashes."""
    for letter, control in zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True):
        text = text.replace("\\" + letter, control)
    return text


@pytest.mark.parametrize(
    "text",
    [
        r"Find $\theta$ if $\tan\theta=1$, $\beta \neq 0$",
        r"\frac{1}{2} \times \binom{4}{2} = \boxed{\tfrac62}",
        r"$\left(\rho\right)$ as $x \to 0$, with $\nu = 2\tau$ and $a \ne b$",
        r"\(\alpha + \vec{v}\) in \triangle ABC, 3 \text{ cm}, \tan x",
        "\\[\n\\theta \\neq 1, \\quad \\nabla f \\rightarrow \\lfloor x \\rfloor\n\\]",
        r"x \neq 0",
        r"\tau",
    ],
)
def test_commands_are_restored(text):
    assert restore_latex(damaged(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "def f(x):\n\tan = 1\n\text = x\n\top = 2\neq = x == 1\nu = 3",
        "if x:\n\tan(3)",
        "$$\nu = x^2\n$$ and \\[\ne^{x} = 1\n\\]",
        "d) $5\ne) $6",
        "a) 4$\nu) 5$",
        "It is $5 and\nnot $6, from\tto\tan apple",
        "Pay 5$, if\not in cash then 6$",
        "```sh\necho $a\tto$b\n```",
        "See\neq 3 above. Left\night shift.\r\nPage one\fPage two",
        "$a +\ne = 5$",
    ],
)
def test_ordinary_tabs_and_newlines_stay(text):
    assert restore_latex(text) == text


def test_one_notice_counts_the_repaired_rows(load, save, caplog):
    prompts = ["Two\nlines", "\frac{p}{q}", "$\theta$ or $\beta$"]
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts]
    dataset = load(save("a.jsonl", "\n".join(map(json.dumps, rows))))
    read = [problem.prompt[0]["content"] for problem in dataset.problems]
    assert read == ["Two\nlines", r"\frac{p}{q}", r"$\theta$ or $\beta$"]
    assert caplog.text.count("LaTeX") == 1
    assert "repaired: 2." in caplog.text
    assert "The first is a.jsonl line 2." in caplog.text


def test_a_table_keeps_a_command_at_the_start_of_a_cell(load, save):
    [problem] = load(save("a.csv", 'problem,answer\n"\\left(1\right)",\frac{1}{2}')).problems
    assert (problem.prompt, problem.gold) == (r"\left(1\right)", r"\frac{1}{2}")

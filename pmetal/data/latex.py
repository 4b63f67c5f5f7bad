r"""Restores LaTeX commands whose backslash was read as an escape.

In JSON and in Python, `"\frac"` with one backslash is a form feed followed by `rac`. Published
datasets have this damage too. Tabs and newlines are also ordinary text, so a command that starts
with one is restored only if the rest of it is no word, or if it stands inside a formula.
"""

import re
from typing import Any

_LETTERS = dict(zip("\a\b\f\n\r\t\v", "abfnrtv", strict=True))
_CANDIDATE = re.compile(r"[\a-\r]([a-z][a-zA-Z]*)")

# These patterns match the text after the backslash, with its first letter restored.
_UNMISTAKABLE = re.compile(
    r"""(?: a(?:lpha|ngle|pprox|rc(?:sin|cos|tan)|rg|st|leph|top|cute)
      | b(?:eta|egin|inom|oxed|ar|mod|f|m|ot|ullet|ackslash|ecause|reve|old\w*|lack\w+|ig\w*)
      | f(?:rac|orall|box|lat|rown)
      | v(?:ec|ar(?:phi|epsilon|theta|pi|rho|sigma|nothing)|ee|ert|dots|dash|space)
      | t(?:heta|imes|riangle\w*|herefore|binom|ext(?:bf|it|rm|tt|sf|normal|style))
      | r(?:ight(?:arrow|leftharpoons)?|ho|vert|Vert|brace|brack|times)
      | n(?:abla|otin|subseteq|onumber) )(?![a-zA-Z])
    | t(?:ext|ilde|ag)\ ?\{ | tfrac[{\d] | rm[ {]
    | tan(?:[(^{]|\ ?(?:\\|\theta|\frac|\alpha|\beta|\d+\^)|\ [a-zA-Z](?![\w'-]))""",
    re.VERBOSE,
)
_IN_FORMULAS = frozenset(
    {"tan", "tanh", "tau", "to", "top", "text", "tfrac", "tilde", "rangle", "rceil", "rfloor"}
)
_IN_INLINE_FORMULAS = frozenset({"neq", "neg", "not", "nmid", "nleq", "ngeq", "nexists"})
_NEEDS_A_FORMULA = _IN_FORMULAS | _IN_INLINE_FORMULAS | {"ne", "nu"}
_NOT_EQUAL = re.compile(r"(?<=[\w)}|])\neq?(?= ?[-\d\\]| \w)|(?<=[\w)}|] )\neq?(?= ?[-\d\\]| \w)")
_BARE_NOT_EQUAL = re.compile(r"(?:\b[a-zA-Z]|[\d)}] |\b[a-zA-Z] )\neq(?: ?-?\d| [a-zA-Z]\b| ?\\)")
_FORMULA = re.compile(
    r"""(?P<code>```.*?```|`[^`\n]+`) | \\\$
    | (?P<display>\$\$[^$]+\$\$|\\\[(?:(?!\\\[).)+?\\\])
    | (?P<inline>\\\((?:(?!\\\().)+?\\\) | \$[^ $][^$]*(?<!\ )\$(?!\d) | \$\ [^$]+\ \$(?!\w))""",
    re.VERBOSE | re.DOTALL,
)
# A text file's reader has already turned the carriage return of `\right` into a newline.
_RIGHT = re.compile(r"\night(?:arrow|(?=[)\]|]|\\[}|]))")


def restore_latex(text: str) -> str:
    """Returns the text with its damaged commands restored, or the same object if it has none."""
    if not _CANDIDATE.search(text):
        return text
    pieces, end = [], 0
    formulas, formula = _FORMULA.finditer(text), None
    for match in _CANDIDATE.finditer(text):
        at = match.start()
        letter = "r" if _RIGHT.match(text, at) else _LETTERS[text[at]]
        name = letter + match[1]
        is_command = bool(_UNMISTAKABLE.match(name + text[match.end() : match.end() + 8]))
        if name == "tan" and at and text[at - 1] in "\n\t":  # indented code
            is_command = False
        if text in ("\tau", "\nu") or (name == "neq" and _is_bare_not_equal(text, at)):
            is_command = True
        elif not is_command and name in _NEEDS_A_FORMULA:
            if formula is None or formula.end() <= at:
                formula = next((found for found in formulas if found.end() > at), None)
            is_command = formula is not None and _is_command_in(formula, name, at)
        if is_command:
            pieces += [text[end:at], "\\", letter]
            end = at + 1
    return "".join(pieces) + text[end:] if pieces else text


def _is_bare_not_equal(text: str, at: int) -> bool:
    return bool(_BARE_NOT_EQUAL.search(text, max(0, at - 2), at + 7))


def _is_command_in(formula: re.Match[str], name: str, at: int) -> bool:
    text, kind = formula.string, formula.lastgroup
    if at < formula.start() or kind not in ("inline", "display"):
        return False
    if name in _IN_FORMULAS:
        return name == "tan" or text[at - 1] not in "\n\t"
    if name in ("ne", "neq") and _NOT_EQUAL.match(text, at):
        return kind == "inline" or name == "neq"
    # The lines of a displayed formula, or of text between two prices, may well start with `u`.
    near = text[max(formula.start(), at - 200) : min(formula.end(), at + 200)]
    names = {"n" + word for word in re.findall(r"\n([a-zA-Z]*)", near)}
    if kind == "display" or not names <= _NEEDS_A_FORMULA | {"nabla", "notin"} or name == "ne":
        return False
    return not re.search(r"[a-zA-Z]{3} [a-zA-Z]{2}|\n[a-z][).:] ", near)


def restore_latex_in(value: Any) -> Any:
    """Applies `restore_latex` to every string inside a row. An undamaged row is not copied."""
    if isinstance(value, str):
        return restore_latex(value)
    if not isinstance(value, dict | list):
        return value
    restored = value
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (new := restore_latex_in(item)) is not item:
            restored = value.copy() if restored is value else restored
            restored[key] = new
    return restored

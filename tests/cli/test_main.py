import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from pmetal.cli.main import COMMANDS, main
from tests.cli.commands import invoke


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "pmetal", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage:" in done.stdout
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    imported = imported_by("--help")
    assert "click" in imported and not imported & {"mlx", "pydantic", "numpy", "transformers"}
    assert not imported_by("eval", "--help") & {"mlx", "numpy", "transformers"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    assert command in invoke("--help").stdout
    assert "--" in invoke(command, "--help").stdout.partition("\n")[2]


def test_the_help_of_grpo_leads_with_an_example_and_the_main_flags(monkeypatch):
    text = invoke("grpo", "--help").stdout
    example, rest = text.partition("Example:")[2].split("Main flags:")
    assert rest.split("\n\n")[0].count("\n  -") == 12 and text.count("  --max-steps") == 1
    seen = []
    monkeypatch.setattr("pmetal.cli.grpo.run_and_print", lambda settings, _: seen.append(settings))
    invoke(*example.replace("\\\n", "").strip().splitlines()[0].split()[1:])
    assert seen[0].eval_fraction


def test_a_mistake_prints_its_remedy_and_no_traceback(tmp_path):
    (tmp_path / "run.toml").write_text("learning_rat = 1e-4")
    result = invoke("grpo", "--config", tmp_path / "run.toml", status=2)
    assert result.stderr.startswith("Error: Unknown setting 'learning_rat' in")
    assert result.stderr.endswith("Did you mean 'learning_rate'?\n") and not result.stdout


def test_only_flags_that_are_typed_override_the_file(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("pmetal.cli.grpo.run_and_print", lambda settings, _: seen.append(settings))
    lines = ['model = "m"', 'dataset = "d"', "seed = 1", "beta = 0.5", "thinking = true"]
    lines += ["speculative = true", 'reward = ["format"]']
    (tmp_path / "run.toml").write_text("\n".join(lines))
    invoke("grpo", "--config", tmp_path / "run.toml", "--seed", 42, "--no-thinking")
    (s,) = seen
    assert (s.seed, s.thinking) == (42, False)
    assert (s.beta, s.speculative, s.reward) == (0.5, True, ["format"])


CASES = [
    ("ev", ["eval"]),
    ("--ver", ["--version"]),
    ("grpo --lora-d", ["--lora-dropout"]),
    ("grpo --algorithm d", ["dapo", "dr-grpo"]),
    ("eval --grpo-kv-bits ", ["2", "4", "8"]),
    ("export --format p", ["peft"]),
]


def completions(shell, line):
    """Pairs of a type and a value, as the shell's script receives them."""
    words = f"pmetal {line}"
    current = words.split(" ")[-1] if shell == "fish" else str(words.count(" "))
    env = {"_PMETAL_COMPLETE": f"{shell}_complete", "COMP_WORDS": words, "COMP_CWORD": current}
    lines = CliRunner().invoke(main, prog_name="pmetal", env=env).stdout.splitlines()
    if shell == "zsh":
        return list(zip(lines[::3], lines[1::3], strict=True))
    return [tuple(line.partition("\t")[0].split(",")) for line in lines]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_commands_flags_choices_and_paths_complete(shell):
    for line, expected in CASES:
        assert completions(shell, line) == [("plain", word) for word in expected]
    assert completions(shell, "grpo --dataset data") == [("file", "data")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "script"),
    [
        (
            "bash",
            'eval "$(_PMETAL_COMPLETE=bash_source pmetal)"; COMP_WORDS=(pmetal grpo --algorithm g);'
            'COMP_CWORD=3; _pmetal_completion pmetal; echo "${COMPREPLY[@]}"',
        ),
        (
            "zsh",
            "compdef() {}; compadd() { echo ${(P)@[-1]} }; words=(pmetal grpo --algorithm g);"
            'eval "$(_PMETAL_COMPLETE=zsh_source pmetal)"; CURRENT=4; _pmetal_completion',
        ),
        (
            "fish",
            "_PMETAL_COMPLETE=fish_source pmetal | source; complete -C 'pmetal grpo --algorithm g'",
        ),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_the_documented_line_works_in_the_real_shell(shell, script):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([shell, "-c", script], env=env, capture_output=True, text=True)
    if "not supported for Bash" in done.stderr:
        pytest.skip("bash is older than 4.4")
    assert done.stdout.split() == ["grpo", "gspo"], done.stderr

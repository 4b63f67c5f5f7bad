import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from benchmarks.metal import __main__ as command
from benchmarks.metal import report, schedule, speculation, step
from benchmarks.metal.chips import M4_MAX
from benchmarks.metal.completions import Recorded
from benchmarks.metal.tracer import traced
from benchmarks.metal.workload import MAC, Shape, Workload

TINY = Shape("Tiny", layers=1, hidden=64, mlp=64, heads=2, kv_heads=1, head_size=32, vocab=256)
SMALL = Workload(2, 2, prompt_tokens=6, median_tokens=6, max_tokens=12)


def test_the_mac_workload_is_on_average_a_third_full():
    assert (len(MAC.lengths), max(MAC.lengths), round(sum(MAC.lengths) / 1024, 1)) == (
        32,
        1024,
        11.5,
    )


def test_a_schedule_has_every_pass_and_prefill():
    kinds = schedule.on_policy, schedule.partial_rollouts
    on_policy, partial = traced(lambda tracer: [kind(tracer, TINY, SMALL) for kind in kinds])

    # A prefill gives the first token, and a sequence that stops wastes a pass.
    passes = [min(length, SMALL.max_tokens - 1) for length in SMALL.lengths]
    rows = [sum(count > n for count in passes) for n in range(max(passes))]
    assert [one.rows for one in on_policy.passes] == rows
    assert [one.overlapped for one in on_policy.passes[:2]] == [False, True]
    assert on_policy.passes[0].kv_positions == 2 * 6 + 4
    assert on_policy.prefills == [2]

    assert max(one.rows for one in partial.passes) == SMALL.completions
    assert sum(partial.prefills) / partial.steps == pytest.approx(2, rel=0.1)
    positions = sum(one.rows for one in partial.passes) / partial.steps
    assert positions == pytest.approx(sum(passes), rel=0.1)
    assert len(partial.passes) / partial.steps < 0.8 * len(on_policy.passes)


@pytest.fixture
def tiny_command(monkeypatch):
    monkeypatch.setattr(command, "SHAPES", {"0.6B": TINY})
    monkeypatch.setattr(command, "MAC", SMALL)
    monkeypatch.setattr(step, "PUBLISHED", {})
    return lambda *args: CliRunner().invoke(command.main, args, catch_exceptions=False)


def test_the_command_gives_its_figures_as_one_object(tiny_command):
    figures = json.loads(tiny_command("--json", "--quick").stdout)
    keys = ["step_speedup_partial", "step_speedup_partial_m4", "step_speedup"]
    keys += ["decode_launches", "decode_host_ratio", "optimiser_launches"]
    assert all(figures[key] > 0 for key in keys)
    parts = figures["models"]["Tiny"]["modelled"]["M4 Max"]
    seconds = {name: part["seconds"] for name, part in parts.items()}
    theirs, ours = (seconds[f"{x}sampling"] + seconds[f"{x}update"] for x in ("peer_", ""))
    assert figures["step_speedup"] == pytest.approx(theirs / ours)


@pytest.mark.slow
def test_on_a_mac_the_command_also_times_the_real_thing(tiny_command, monkeypatch):
    monkeypatch.setattr(command, "on_gpu", lambda: True)
    assert "| Modelled s, M4 Max | Modelled s, M4 | Measured s, here |" in tiny_command().stdout
    measured = json.loads(tiny_command("--json").stdout)["models"]["Tiny"]["measured"]
    assert all(measured[name] > 0 for name in ("sampling", "update", "peer_sampling"))


def test_the_command_stops_if_it_is_far_from_a_published_speed(tiny_command, monkeypatch):
    monkeypatch.setattr(step, "PUBLISHED", {TINY: 100.0})
    result = tiny_command("--json")
    assert result.exit_code == 1
    assert "from mlx-lm's published speeds" in result.stderr


def test_a_replay_gains_only_from_drafts_that_match_the_recorded_text():
    work = Workload(1, 1, prompt_tokens=6, max_tokens=48)
    shapes = replace(TINY, layers=8, hidden=8192, mlp=32768), TINY

    def replay(tracer):
        def run(ids, guesses, drafter):
            recorded = [Recorded([1, 2, 3], ids, [(token, 0.0) for token in guesses])]
            return replay.run(recorded, M4_MAX, drafter, 3)

        replay = speculation.Replay(tracer, shapes, work, [1e-3, 1e-4], host_scale=0)
        looping, counting = [4, 5, 6] * 16, list(range(10, 58))
        return {
            (M4_MAX, None, 0): run(looping, looping, None),
            (M4_MAX, "text", 3): run(looping, counting, "text"),
            (M4_MAX, "model", 3): run(counting, counting, "model"),
            (M4_MAX, "unrepeated text", 3): run(counting, counting, "text"),
            (M4_MAX, "wrong model", 3): run(counting, looping, "model"),
        }

    replays = traced(replay)
    plain, *others = replays.values()
    gains = [one.gains(plain)[1] for one in others]
    assert min(gains[:2]) > 2
    assert max(gains[2:]) < 1
    assert [one.accepted > 30 for one in others] == [True, True, False, False]
    assert "| 1.25x |" in report.speculation(replays, {key[1:]: 1.25 for key in replays})

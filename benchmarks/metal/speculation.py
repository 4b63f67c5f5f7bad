"""Replays recorded completions through the real engine, drafters and drafting rule.

The engine's clock is the meter's, so the rule chooses its drafts as it would on that chip. Runs
differ, because the rule reacts to the drafters' host time, which is measured.

The draft model's guesses were recorded on the true text. So after a wrong guess, its confidence in
the next one is not quite what it would be in a run.
"""

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import mlx.core as mx

from benchmarks.metal import ours, peers, step
from benchmarks.metal.chips import CHIPS, Chip
from benchmarks.metal.completions import Recorded
from benchmarks.metal.graph import Known
from benchmarks.metal.sampling import OurPasses
from benchmarks.metal.schedule import Pass, narrow
from benchmarks.metal.tracer import Tracer, traced
from benchmarks.metal.workload import MAC, QWEN3_06B, Shape, Workload
from pmetal.engine import engine as engine_module
from pmetal.engine.engine import Engine
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.scheduler import Budget
from pmetal.engine.sequence import DecodeInput, Request, Sequence
from pmetal.engine.speculative import draft_model
from pmetal.engine.speculative.ngram import NgramDrafter
from pmetal.engine.speculative.speculation import Speculation
from pmetal.records import Prompt

THIN = 8  # a pass of at most this many sequences


@dataclass
class Replayed:
    """Modelled seconds, and counts."""

    seconds: float = 0
    thin_seconds: float = 0
    thin_tokens: int = 0
    thin_passes: int = 0
    drafted: int = 0
    accepted: int = 0

    def gains(self, plain: "Replayed") -> tuple[float, float]:
        """The gain in tokens a second over `plain`: in the thin passes, and on the whole."""
        thin = self.thin_tokens / self.thin_seconds / (plain.thin_tokens / plain.thin_seconds)
        return thin, plain.seconds / self.seconds


def modelled(
    shapes: tuple[Shape, Shape],
    work: Workload,
    completions: list[Recorded],
    cases: list[tuple[str, int]],
) -> dict[tuple[Chip, str | None, int], Replayed]:
    """Replays plain decoding, and each case of a drafter and its most tokens, on each chip."""

    def passes() -> list[Callable[[], object]]:
        reference = peers.decoding(
            QWEN3_06B.mlx_lm_model(), QWEN3_06B, MAC.completions, MAC.median_tokens
        )
        return [
            reference,
            step.our_pass(shapes[0], work),
            step.our_pass(shapes[1], work, lora=False),
        ]

    reference_s, *own_s = step.host_seconds(passes)
    scale = QWEN3_06B.mlx_lm_host_s / reference_s

    def replay(tracer: Tracer) -> dict[tuple[Chip, str | None, int], Replayed]:
        one = Replay(tracer, shapes, work, [scale * x for x in own_s], scale)
        return {
            (chip, *case): one.run(completions, chip, *case)
            for chip in CHIPS
            for case in ((None, 0), *cases)
        }

    return traced(replay)


class Replay:
    """Runs narrow models, and charges each pass as it would cost at full size."""

    def __init__(
        self,
        tracer: Tracer,
        shapes: tuple[Shape, Shape],
        work: Workload,
        host_s: list[float],
        host_scale: float,
    ) -> None:
        """`shapes` and `host_s` are the policy's and the draft model's.

        `host_scale` takes this machine's CPU time to the modelled host's.
        """
        self._shapes, self._work = shapes, work
        self._host_s, self._host_scale = host_s, host_scale
        self._passes = [
            OurPasses(tracer, shape.policy(lora=is_policy), shape, work, seconds)
            for shape, is_policy, seconds in zip(shapes, (True, False), host_s, strict=True)
        ]

    def run(
        self, completions: list[Recorded], chip: Chip, drafter: str | None, most: int
    ) -> Replayed:
        """`drafter` is "text", "model", or None for plain decoding."""
        clock, work = _Clock(self._host_scale), self._work
        runner = self._runner(0, chip, clock)
        stop_ids = {x.ids[-1] for x in completions if len(x.ids) < work.max_tokens}
        speculation = self._speculation(drafter, most, chip, clock) if drafter else None
        engine = Engine(runner, stop_ids, Budget(), speculation)
        script = {
            engine.submit(Request(Prompt(tuple(x.prompt), ""), n, work.max_tokens)): x
            for n, x in enumerate(completions)
        }
        tokens = {seq: [(token, 0.0) for token in x.ids] for seq, x in script.items()}
        guesses = {seq: x.guesses for seq, x in script.items()}
        result = Replayed()
        with (
            mock.patch.object(engine_module, "time", clock),
            mock.patch.object(engine_module, "sample", _scripted(tokens, clock)),
            mock.patch.object(draft_model, "sample", _scripted(guesses, clock)),
        ):
            while engine.busy:
                is_thin = all(seq.ids for seq in script) and len(engine.scheduler.running) <= THIN
                began, before = clock.now, replace(engine.counts)
                engine.step()
                if is_thin:
                    result.thin_seconds += clock.now - began
                    result.thin_tokens += engine.counts.tokens - before.tokens
                    result.thin_passes += engine.counts.passes - before.passes
        assert all(seq.ids == x.ids for seq, x in script.items())
        counts = engine.counts
        return replace(result, seconds=clock.now, drafted=counts.drafted, accepted=counts.accepted)

    def _runner(self, number: int, chip: Chip, clock: "_Clock") -> ModelRunner:
        """Returns a narrow model's runner, whose passes take the full model's time on `clock`."""
        runner = ours.new_engine(narrow(self._shapes[number]).policy(lora=False), 1).runner
        passes, decode, prefill = self._passes[number], runner.decode, runner.prefill

        def timed_decode(inputs: list[DecodeInput], *args: Any) -> mx.array:
            one = Pass.of(inputs)
            one = replace(one, overlapped=False) if number else one  # a drafter waits for each
            seconds = passes.decode(one, chip).seconds
            clock.launch(min(seconds, self._host_s[number]), seconds)
            logits = decode(inputs, *args)
            runner.compiled.traces = 0  # the tracer runs a compiled function anew at every call
            return logits

        def timed_prefill(chunks: list[Any]) -> None:
            tokens = sum(count for _, count in chunks)
            clock.now += passes.prefill(-(-tokens // self._work.prompt_tokens), chip).seconds
            prefill(chunks)

        runner.decode, runner.prefill = timed_decode, timed_prefill
        return runner

    def _speculation(self, kind: str, most: int, chip: Chip, clock: "_Clock") -> Speculation:
        if kind == "text":
            drafter = NgramDrafter()
        else:
            runner = self._runner(1, chip, clock)
            drafter = draft_model.ModelDrafter(runner, self._shapes[1].vocab, Budget.prefill_tokens)
            drafter.propose = clock.charged(drafter.propose, -1)  # its passes are modelled instead
        speculation = Speculation(drafter, most)
        speculation.draft = clock.charged(speculation.draft)
        speculation.record_pass = clock.charged(speculation.record_pass)
        return speculation


class _Clock:
    """Modelled time, which stands in for the `time` module."""

    def __init__(self, host_scale: float) -> None:
        self.now, self._host_scale = 0.0, host_scale
        self._unfinished_s = 0.0

    def perf_counter(self) -> float:
        return self.now

    def launch(self, build_s: float, total_s: float) -> None:
        """Building the pass takes its time now, and the rest is spent on waiting for its tokens."""
        self.wait()
        self.now += build_s
        self._unfinished_s = total_s - build_s

    def wait(self) -> None:
        self.now += self._unfinished_s
        self._unfinished_s = 0.0

    def charged(self, function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        """Wraps `function`, so that its CPU time counts as the modelled host's."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            gc.freeze()  # or a collection would walk the meter's own objects on the host's time
            began = time.thread_time()
            result = function(*args, **kwargs)
            self.now += sign * (time.thread_time() - began) * self._host_scale
            gc.unfreeze()
            return result

        return timed


def _scripted(
    script: dict[Sequence, list[tuple[int, float]]], clock: _Clock
) -> Callable[..., Iterable[mx.array]]:
    """Returns a `sample` that reads tokens and log-probs from `script`, for the sequences in it."""
    sample = engine_module.sample

    def scripted(logits: mx.array, inputs: list[DecodeInput]) -> Iterable[mx.array]:
        if inputs[0].seq not in script:  # a pass that is being traced for its price
            return sample(logits, inputs)
        clock.wait()
        drawn = [
            script[item.seq][min(item.start + 1 + n, len(script[item.seq]) - 1)]
            for item in inputs
            for n in range(item.count)
        ]
        return [Known([token for token, _ in drawn], mx.int32), Known([x for _, x in drawn])]

    return scripted

"""Samples real completions of GSM8K questions once, with a draft model's guess at each token."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx

from benchmarks import rollouts
from benchmarks.metal.workload import Workload
from benchmarks.trainers.job import SYSTEM_PROMPT
from pmetal.config.sections import ModelSettings, PromptSettings
from pmetal.engine.engine import Engine
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.sampler import sample, to_host
from pmetal.engine.scheduler import Budget
from pmetal.engine.sequence import DecodeInput, Prefix, Request, Sequence
from pmetal.files import write_atomically
from pmetal.models.chat import Chat
from pmetal.models.hub import locate
from pmetal.models.loading import load_policy
from pmetal.ops.noise import key_of
from pmetal.records import Problem

POLICY, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHUNK = 128  # tokens that the draft model reads in one pass


@dataclass(frozen=True)
class Recorded:
    """One completion, sampled at temperature 1."""

    prompt: list[int]
    ids: list[int]
    # At each position, what the draft model samples with the policy's noise, and its log-prob.
    guesses: list[tuple[int, float]]


def recorded(folder: Path, gsm8k: Path, work: Workload) -> list[Recorded]:
    """Returns a step's completions in order. Those that are not yet in `folder` are sampled."""
    paths = {
        name: folder / "{}-{}-of-{}.json".format(*name, work.max_tokens) for name in _names(work)
    }
    if missing := [name for name, path in paths.items() if not path.exists()]:
        folder.mkdir(parents=True, exist_ok=True)
        for name, completion in _sample(missing, gsm8k, work.max_tokens):
            write_atomically(paths[name], json.dumps(asdict(completion)).encode())
    return [Recorded(**json.loads(path.read_bytes())) for path in paths.values()]


def _sample(
    names: list[tuple[int, int]], gsm8k: Path, max_tokens: int
) -> Iterator[tuple[tuple[int, int], Recorded]]:
    """A token's noise depends only on its request, so a resumed run samples the same text."""
    chat = Chat.load(locate(POLICY), PromptSettings(system_prompt=SYSTEM_PROMPT))
    policy, draft = (
        ModelRunner(load_policy(locate(model), ModelSettings(model=model)).network, None)
        for model in (POLICY, DRAFT_MODEL)
    )
    questions = _questions(gsm8k)
    engine, seqs = Engine(policy, chat.stop_ids, Budget()), {}
    for name in names:
        prompt = chat.render(Problem(questions[name[0]]))
        seqs[engine.submit(Request(prompt, key_of(*name), max_tokens))] = name
    while engine.busy:
        for seq in engine.step():
            if seq.finish:
                yield (
                    seqs[seq],
                    Recorded(list(seq.request.prompt.ids), seq.ids, _guesses(draft, seq)),
                )


def measured_gain(gsm8k: Path, work: Workload, drafter: str, most: int) -> float:
    """Samples the same completions here with and without drafts, by turns, and times both."""
    bench = rollouts.Bench(ModelSettings(model=POLICY), _questions(gsm8k)[: work.prompts])
    draft_model = DRAFT_MODEL if drafter == "model" else None
    plain, drafting = (
        bench.engine(),
        bench.engine(speculative=True, speculative_draft_tokens=most, draft_model=draft_model),
    )
    for engine, name in itertools.product((plain, drafting), _names(work)):
        engine.submit(Request(bench.prompts[name[0]], key_of(*name), work.max_tokens))
    rollouts.take_turns(plain, drafting)
    return plain.counts.seconds / drafting.counts.seconds


def _names(work: Workload) -> list[tuple[int, int]]:
    """Each completion's question, and its number in the group."""
    return list(itertools.product(range(work.prompts), range(work.group_size)))


def _questions(gsm8k: Path) -> list[str]:
    return [json.loads(line)["question"] for line in gsm8k.read_text("utf-8").splitlines()]


def _guesses(runner: ModelRunner, finished: Sequence) -> list[tuple[int, float]]:
    seq = Sequence(finished.request, Prefix(finished.request.prompt))
    runner.begin(seq.prefix)
    runner.prefill([(seq.prefix, seq.prefix.length)])
    guesses = to_host(*sample(runner.first_logits(seq.prefix)[None], [DecodeInput(seq, -1)]))
    for start in range(0, len(finished.ids) - 1, _CHUNK):
        ids = finished.ids[:-1][start : start + _CHUNK]
        inputs = [DecodeInput(seq, start, len(ids))]
        guesses += to_host(*sample(runner.decode(inputs, mx.array(ids)), inputs))
    runner.release(seq)
    return guesses

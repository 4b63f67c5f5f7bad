import logging
from dataclasses import replace

import pytest

from pmetal.commands.engine import build_engine, check_draft_model
from pmetal.config.commands import ServeSettings
from pmetal.config.sections import PromptSettings
from pmetal.engine.compiled import padded_rows
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.scheduler import Budget
from pmetal.engine.sequence import Prefix, Request, Sequence
from pmetal.engine.speculative.draft_model import ModelDrafter
from pmetal.engine.speculative.ngram import NgramDrafter
from pmetal.engine.speculative.speculation import DraftToken, Speculation
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.ops import device
from pmetal.records import Prompt
from tests.engine.eager import Eager
from tests.engine.test_engine import STOPS, requests
from tests.naive import finish, tiny_engine, tiny_policy
from tests.tiny import PLAIN_FAMILY, checkpoint


class Oracle:
    """Proposes the tokens that decoding without speculation gave or, with `wrong`, other ones."""

    def __init__(self, seqs, wrong=False):
        self.truth, self.wrong = {seq.request.key: seq.ids for seq in seqs}, wrong

    def propose(self, seqs, most):
        ahead = (
            self.truth[r.request.key][len(r.ids) :][:n] for r, n in zip(seqs, most, strict=True)
        )
        return [[DraftToken((token + self.wrong) % 256, 0) for token in ids] for ids in ahead]

    def release(self, seq):
        pass


def model_drafter(family="llama", seed=1):
    return ModelDrafter(ModelRunner(tiny_policy(family, seed=seed).network, None), 288, chunk=4)


@pytest.mark.parametrize("drafter", ["lookup", "model", "wrong"])
@pytest.mark.parametrize(
    ("family", "kv_bits", "sampling"),
    [
        ("qwen3", None, {"temperature": 1.0}),
        ("gemma3_text", None, {"temperature": 0.6}),  # far past its window of 8
        ("llama", 4, {"temperature": 0.6, "top_k": 4, "top_p": 0.9}),
    ],
)
def test_speculation_does_not_change_the_sampled_tokens(drafter, family, kv_bits, sampling):
    policy, asked = tiny_policy(family), requests(max_tokens=24, size=2, **sampling)
    plain = finish(tiny_engine(policy, STOPS, kv_bits), asked)
    make = {"lookup": NgramDrafter, "model": model_drafter, "wrong": lambda: Oracle(plain, True)}
    speculation = Eager(make[drafter](), 3, pauses=family == "llama")
    engine = tiny_engine(policy, STOPS, kv_bits, speculation, max_seqs=4)
    seqs = finish(engine, asked) + finish(engine, asked)
    assert engine.counts.drafted > 20
    if drafter != "model":  # an unrelated random model is right only by chance
        assert (engine.counts.accepted == 0) == (drafter == "wrong")
    assert [seq.ids for seq in seqs] == [seq.ids for seq in plain] * 2
    for seq, expected in zip(seqs, plain, strict=False):
        assert seq.logprobs == pytest.approx(expected.logprobs, abs=1e-4 if not kv_bits else 0.05)


@pytest.mark.parametrize("pauses", [False, True])
def test_a_draft_model_with_the_policys_weights_and_noise_is_always_right(pauses):
    engine = tiny_engine(tiny_policy(), speculation=Eager(model_drafter("qwen3", 0), 3, pauses))
    finish(engine, requests(max_tokens=41))
    assert engine.metrics()["speculative/acceptance_rate"] == 1
    assert pauses or engine.counts.passes == 1 + 10


def test_lookup_drafts_from_the_problems_earlier_rollouts():
    engine = tiny_engine(tiny_policy(), speculation=Eager(NgramDrafter(), 7))
    asked = requests([6], size=1, max_tokens=41)
    finish(engine, asked)
    engine.restart()
    finish(engine, asked)
    assert engine.counts.passes == 1 + 5


@pytest.mark.usefixtures("on_cpu")  # on an idle GPU, a wrong draft costs next to nothing
def test_drafting_pauses_when_it_loses_time():
    policy, asked = tiny_policy(), requests([5], size=2, max_tokens=300)
    plain = finish(tiny_engine(policy), asked)
    engine = tiny_engine(policy, speculation=Speculation(Oracle(plain, wrong=True), 3))
    finish(engine, asked)
    assert 0 < engine.counts.drafted < 0.1 * 3 * 600


def sevens(count, most=3, plain_s=1.0):
    """Returns sequences that only ever sample 7, and a rule whose drafter knows that."""
    prompt = Prompt((1,), "")
    seqs = [Sequence(Request(prompt, n, 999), Prefix(prompt), [7]) for n in range(count)]
    speculation = Speculation(Oracle([replace(seq, ids=[7] * 999) for seq in seqs]), most)
    while not speculation.is_on(count):
        speculation.record_plain(count, plain_s)
    return seqs, speculation


def run_pass(speculation, seqs, draft_s=0.0, pass_s=1.0, rows=int):
    drafts = speculation.draft(seqs, True, rows)
    for seq in seqs:
        seq.ids += [7, *drafts[seq]]
    speculation.record_pass(draft_s, pass_s)
    return sum(map(len, drafts.values()))


def test_acceptance_rates_are_learnt_from_proposals_that_are_not_verified():
    seqs, speculation = sevens(16)
    assert [run_pass(speculation, seqs) for _ in range(2)] == [0, 32]


def test_a_draft_takes_the_place_of_padding_however_unlikely_it_is():
    seqs, speculation = sevens(17)
    assert run_pass(speculation, seqs, rows=padded_rows) == 24 - 17


@pytest.mark.parametrize(("draft_s", "drafted"), [(0.001, 8), (0.9, 1)])
def test_a_slow_drafter_is_asked_for_fewer_tokens(draft_s, drafted):
    seqs, speculation = sevens(1, most=8)
    assert [run_pass(speculation, seqs, draft_s) for _ in range(40)][-1] == drafted


@pytest.mark.parametrize(("draft_s", "retries"), [(0.1, True), (5.0, False)])
def test_a_cheap_drafter_that_lost_time_in_a_full_batch_is_tried_in_a_thin_one(draft_s, retries):
    seqs, speculation = sevens(32)
    while speculation.is_on(32):
        run_pass(speculation, seqs, draft_s, rows=lambda n: n if n == 32 else 10_000)  # none fits

    def is_on_after_some_passes(count):
        for _ in range(5):
            speculation.is_on(count)
            speculation.record_plain(count, 1.0)
        return speculation.is_on(count)

    assert not is_on_after_some_passes(20)
    assert is_on_after_some_passes(8) == retries


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_gpu_drafts_only_if_that_beats_decoding_one_pass_ahead(on_gpu, monkeypatch):
    monkeypatch.setattr(device, "on_gpu", lambda: on_gpu)
    seqs, speculation = sevens(1, most=1, plain_s=0.3)
    for _ in range(12):
        if speculation.is_on(1):
            run_pass(speculation, seqs, pass_s=1.0)
    assert speculation.is_on(1) != on_gpu


def test_a_pass_that_was_traced_is_not_held_against_drafting():
    seqs, speculation = sevens(2)
    for _ in range(20):
        run_pass(speculation, seqs, draft_s=50.0, pass_s=None)
    assert speculation.is_on(2)


def test_it_drafts_when_the_drafts_are_right():
    policy, asked = tiny_policy(), requests([5], size=1, max_tokens=200)
    oracle = Oracle(finish(tiny_engine(policy), asked))
    engine = tiny_engine(policy, speculation=Speculation(oracle, 3))
    finish(engine, asked)
    assert engine.counts.accepted > 0


def test_the_lookup_index_is_bounded():
    drafter = NgramDrafter(limit=100)
    for number in range(50):
        prompt = Prompt((number,), "")
        drafter.release(Sequence(Request(prompt, 0, 30), Prefix(prompt), list(range(30))))
    assert drafter.size == 90


def test_a_draft_model_with_another_vocabulary_is_refused():
    folder = checkpoint("qwen3")
    chat, model = Chat.load(folder, PromptSettings()), str(folder)
    check_draft_model(
        chat, ServeSettings(model=model, draft_model=str(checkpoint("qwen3", seed=1)))
    )
    with pytest.raises(InputError, match="another vocabulary"):
        check_draft_model(chat, ServeSettings(model=model, draft_model=str(checkpoint("llama"))))


def test_a_model_that_cannot_speculate_says_so_in_one_line(caplog):
    family, notice = PLAIN_FAMILY, "speculation are off"
    folder = checkpoint(family)
    with caplog.at_level(logging.INFO, "pmetal"):
        model, chat = str(folder), Chat.load(folder, PromptSettings())
        policy = tiny_policy(family)
        engine = build_engine(policy, chat, ServeSettings(model=model, speculative=True), Budget())
    finish(engine, requests(size=1))
    assert engine.counts.drafted == 0
    assert [notice in message for message in caplog.messages if "speculat" in message.lower()] == [
        True
    ]

from pmetal.engine.sequence import Request
from pmetal.records import Problem, Prompt
from tests.naive import finish, tiny_engine
from tests.tiny_vision import model_files, picture


def test_a_cached_prefix_is_reused_only_with_its_own_images():
    files = model_files("qwen2_vl")
    policy = files.load()
    first, other = (files.chat.render(Problem("?", images=(picture((56, 56), n),))) for n in (1, 2))
    assert first.ids == other.ids
    engine = tiny_engine(policy)

    def sample(engine, prompt):
        before = engine.counts.positions
        [seq] = finish(engine, [Request(prompt, 0, 1, cache_prefix=True)])
        return seq.logprobs, engine.counts.positions - before

    sample(engine, first)
    assert sample(engine, other) == sample(tiny_engine(policy), other)
    assert sample(engine, Prompt((*first.ids, 1, 2), "", images=first.images))[1] == 2

import pytest

STUB = 'def twice(n):\n    """Double n."""\n'


@pytest.mark.parametrize("prompt", [STUB, [{"role": "user", "content": STUB}]])
def test_a_prompt_and_its_completion_keep_their_white_space(load, prompt):
    [problem] = load([{"prompt": prompt, "completion": "    return 2 * n\n"}]).problems
    assert (problem.prompt, problem.reply) == (prompt, "    return 2 * n\n")

from tests.training import runs


def test_a_reward_is_told_the_runs_length_on_held_out_rows_too(tmp_path, monkeypatch):
    told, score = set(), runs.InProcess.score

    def watched(reward, group, progress):
        told.add((progress.step, progress.max_steps))
        return score(reward, group, progress)

    monkeypatch.setattr(runs.InProcess, "score", watched)
    runs.use_reward(monkeypatch)
    held_out = runs.write_rows(tmp_path / "held.jsonl", 2, first=50)
    runs.start(tmp_path, max_steps=2, eval_dataset=held_out, eval_every=1)
    assert told == {(0, 2), (1, 2), (2, 2)}

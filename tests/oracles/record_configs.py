"""Records transformers' logits for the models of tests/models/config_cases.py, in configs.json.

    python -m tests.oracles.record_configs PYTHON

PYTHON is the interpreter of an environment with PyTorch and transformers. The script also checks
that transformers gives the same logits from the config that pmetal exports.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURE = Path(__file__).with_name("configs.json")


def record(python):
    import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
    from pmetal.models.companions import write_config
    from pmetal.models.files import read_config
    from tests.models.config_cases import (
        CASES,
        IDS,
        KEPT_LOGITS,
        save_with_transformers_5,
        write_model,
    )

    with tempfile.TemporaryDirectory() as temporary:
        for name, case in CASES.items():
            write_model(Path(temporary, name), *case)
            exported = write_model(Path(temporary, f"{name}-exported"), *case)
            save_with_transformers_5(exported)
            write_config(exported, read_config(exported), "float32")
        command = [python, __file__, "--load", temporary, json.dumps(IDS)]
        theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
    recorded = theirs["versions"]
    for name in CASES:
        assert theirs[name] == theirs[f"{name}-exported"], name
        recorded[name] = [round(logit, 5) for logit in theirs[name][:KEPT_LOGITS]]
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(models, ids):
    import torch
    import transformers
    from torch_models import load_pretrained

    recorded = {"versions": {lib.__name__: lib.__version__ for lib in (torch, transformers)}}
    for folder in sorted(Path(models).iterdir()):
        model = load_pretrained(folder)
        with torch.no_grad():
            recorded[folder.name] = model(torch.tensor([json.loads(ids)])).logits[0, -1].tolist()
    print(json.dumps(recorded))


if __name__ == "__main__":
    load(*sys.argv[2:]) if sys.argv[1] == "--load" else record(sys.argv[1])

"""Records the logits that transformers and PEFT give for each export, beside its digest.

    python -m tests.oracles.record_exports PYTHON

PYTHON is the interpreter of an environment with PyTorch, transformers and PEFT. The versions go
into the fixture, exports.json.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURE = Path(__file__).with_name("exports.json")


def record(python):
    import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
    from tests import tiny
    from tests.export import trained_runs

    with tempfile.TemporaryDirectory() as temporary:
        cases, ours = {}, {}
        for name in (*trained_runs.CASES, *trained_runs.SLOW_CASES):
            run, output = Path(temporary, "runs", name), Path(temporary, "exports", name)
            ours[name] = trained_runs.export_case(name, run, output)
            cases[name] = trained_runs.digest(output)
        folder = trained_runs.make_peft_adapter(output.with_name("made-by-peft"))
        ours[folder.name], cases[folder.name] = trained_runs.logits_with(folder), {}
        for family in trained_runs.JOINED_EXPERTS:
            name = f"{family}-made-by-peft"
            folder = trained_runs.make_peft_experts(output.with_name(name), family)
            ours[name], cases[name] = trained_runs.logits_with(folder, family), {}
        command = [python, __file__, "--load", str(output.parent), json.dumps(trained_runs.IDS)]
        bases = tiny.checkpoint().parent  # an export gives only the name of a local base
        theirs = json.loads(subprocess.check_output(command, cwd=bases).splitlines()[-1])
    for name, case in cases.items():
        logits = theirs["logits"][name]
        print(f"{name}: largest error {abs(ours[name] - logits).max():.1e}")
        case["logits"] = [round(logit, 5) for logit in logits[: trained_runs.KEPT_LOGITS]]
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in (theirs["versions"] | cases).items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(exports, ids):
    import peft
    import torch
    import transformers
    from torch_models import load_pretrained

    logits = {}
    for folder in Path(exports).iterdir():
        is_adapter = "peft" in folder.name
        base = (
            peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
            if is_adapter
            else folder
        )
        model = load_pretrained(base)
        transformers.AutoTokenizer.from_pretrained(base)
        if is_adapter:
            model = peft.PeftModel.from_pretrained(model, folder)
        with torch.no_grad():
            logits[folder.name] = model(torch.tensor([json.loads(ids)])).logits[0, -1].tolist()
    versions = {library.__name__: library.__version__ for library in (peft, torch, transformers)}
    print(json.dumps({"versions": versions, "logits": logits}))


if __name__ == "__main__":
    load(*sys.argv[2:]) if sys.argv[1] == "--load" else record(sys.argv[1])

"""Records the log-probs and gradients that transformers and PEFT give, in families.json.

    python -m tests.oracles.record_families PYTHON

PYTHON is the interpreter of an environment with PyTorch, transformers and PEFT. They compute each
case of tests/models/family_cases.py in float32, from the stored weights, dequantised if need be.
For a bfloat16 case, the error that they make in bfloat16 themselves is recorded too.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURE = Path(__file__).with_name("families.json")


def record(python):
    import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
    from pmetal.export.fused import write_fused
    from pmetal.export.peft import write_peft
    from pmetal.export.rounding import Rounding
    from pmetal.models.files import read_config
    from tests.models import family_cases as cases

    names = [*cases.QUICK_CASES, *cases.SLOW_CASES]
    with tempfile.TemporaryDirectory() as temporary:
        for name in names:
            base, policy = cases.checkpoint(name), cases.adapted_policy(name)
            if "4bit" in name:
                source, base = base, Path(temporary, name, "base")
                base.mkdir(parents=True)
                write_fused(base, source, None, "float32", Rounding(), for_hub=True, qlora=False)
            for seed in ("weights", "direction"):
                folder, adapter = Path(temporary, name, seed), cases.random_adapter(policy, seed)
                folder.mkdir(parents=True)
                write_peft(folder, adapter, str(base), read_config(base), qlora=False, vision=False)
        inputs = json.dumps([cases.PROMPT, cases.COMPLETIONS, cases.TOKEN_WEIGHTS.tolist()])
        command = [python, __file__, "--load", temporary, inputs]
        theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
    recorded = theirs["versions"] | {name: theirs[name] for name in names}
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(cases, inputs):
    import peft
    import torch
    import transformers

    recorded = {"versions": {lib.__name__: lib.__version__ for lib in (peft, torch, transformers)}}
    for case in Path(cases).iterdir():
        exact = compute(case, torch.float32, *json.loads(inputs))
        recorded[case.name] = {k: [round(x, 5) for x in v.tolist()] for k, v in exact.items()}
        if "bfloat16" in case.name:
            rounded = compute(case, torch.bfloat16, *json.loads(inputs))
            errors = {key: (rounded[key] - exact[key]).square().mean().sqrt() for key in exact}
            recorded[case.name]["bfloat16_rms"] = {k: round(x.item(), 5) for k, x in errors.items()}
    print(json.dumps(recorded))


def compute(case, dtype, prompt, completions, token_weights):
    import peft
    import torch
    from safetensors.torch import load_file
    from torch_models import load_pretrained

    base = peft.PeftConfig.from_pretrained(case / "weights").base_model_name_or_path
    model = load_pretrained(base, dtype)
    model = peft.PeftModel.from_pretrained(model, case / "weights", is_trainable=True).eval()
    runs = [model(torch.tensor([prompt + ids[:-1]])).logits[0] for ids in completions]
    rows = torch.cat([logits[len(prompt) - 1 :] for logits in runs]).float().log_softmax(-1)
    tokens = [token for ids in completions for token in ids]
    logprobs = rows[range(len(tokens)), tokens]
    (logprobs * torch.tensor(token_weights)).sum().backward()
    gradient = {
        name.replace(".default", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    direction = load_file(case / "direction/adapter_model.safetensors")
    assert gradient.keys() == direction.keys(), case.name
    slopes = [(gradient[name] * direction[name]).sum() for name in sorted(direction)]
    entropies = -(rows.exp() * rows).sum(-1)
    return {"logprobs": logprobs, "entropies": entropies, "slopes": torch.stack(slopes)}


if __name__ == "__main__":
    load(*sys.argv[2:]) if sys.argv[1] == "--load" else record(sys.argv[1])

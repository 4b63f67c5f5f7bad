"""Records transformers' prompts and log-probs for the tiny vision models, from its own processors.

    python -m tests.oracles.record_vision PYTHON

PYTHON is the interpreter of an environment with PyTorch, torchvision, transformers and PEFT. The
versions go into the fixture, vision.json. The adapter reaches it through `--format peft`.
"""

import io
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURE = Path(__file__).with_name("vision.json")
COMPLETION = (72, 105, 32, 116, 104, 101, 114, 101)


def record(python):
    import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
    from pmetal.export.export import export_run
    from pmetal.models.record import TrainingRecord, write_record
    from tests import tiny_vision

    with tempfile.TemporaryDirectory() as temporary:
        folders = {}
        for family in tiny_vision.FAMILIES:
            files, run = tiny_vision.model_files(family), Path(temporary, family)
            tiny_vision.save_adapter(run, tiny_vision.change_adapter(files.load()), files.folder)
            write_record(run, TrainingRecord(model=str(files.folder), vlm=True))
            folders[family] = files.folder, export_run(run, "peft", run / "peft").output
        rows = [(problem.prompt, problem.images) for problem in tiny_vision.mixed_problems()]
        job = pickle.dumps((folders, rows))
        theirs = subprocess.check_output([python, __file__, "--load"], input=job)
    recorded = json.loads(theirs.splitlines()[-1])
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(folders, rows):
    import peft
    import transformers

    recorded = {"transformers": transformers.__version__, "peft": peft.__version__}
    for family, (folder, adapter) in folders.items():
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        model = peft.PeftModel.from_pretrained(model, adapter).eval()
        if family.startswith("qwen"):
            processor = transformers.AutoProcessor.from_pretrained(folder)
            processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(
                folder
            )
        else:
            processor = transformers.Idefics3Processor.from_pretrained(
                folder, backend="pil", image_seq_len=4
            )
        recorded[family] = [measure(model, processor, family, *row) for row in rows]
    print(json.dumps(recorded))


def measure(model, processor, family, prompt, sources):
    import torch
    from PIL import Image

    images = [Image.open(io.BytesIO(source)) for source in sources]
    if isinstance(prompt, str):
        parts = [{"type": "image"}] * len(images) + [{"type": "text", "text": prompt}]
        prompt = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(prompt, add_generation_prompt=True)
    options = {}
    if images and not family.startswith("qwen"):  # or it scales every picture up to 4 x 4 tiles
        options["size"] = {"longest_edge": max(images[0].size)}
    text += bytes(COMPLETION).decode()
    inputs = processor(text=[text], images=images or None, return_tensors="pt", **options)
    with torch.no_grad():
        logprobs = model(**inputs).logits[0, -len(COMPLETION) - 1 : -1].log_softmax(-1)
    return {
        "ids": inputs["input_ids"][0, : -len(COMPLETION)].tolist(),
        "logprobs": [round(logprobs[n, token].item(), 5) for n, token in enumerate(COMPLETION)],
    }


if __name__ == "__main__":
    load(*pickle.load(sys.stdin.buffer)) if sys.argv[1] == "--load" else record(sys.argv[1])

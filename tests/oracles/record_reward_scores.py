"""Records transformers' scores, one completion at a time, for tiny and real classifiers.

Run from the repository's root, in an environment with PyTorch and transformers:

    python -m tests.oracles.record_reward_scores
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.rewards.model.classifiers import COMPLETIONS, PROMPT, RECORDED, TOKENS, write_classifier

SHAPE = {"vocab_size": len(TOKENS), "max_position_embeddings": 128, "pad_token_id": 0}
BERT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
BERT |= {"num_attention_heads": 2}
DECODER = BERT | {"num_key_value_heads": 1, "rope_parameters": {"rope_theta": 500.0}}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
TINY = {
    "llama": DECODER | {"num_labels": 1, "rope_parameters": LLAMA3_ROPE},
    "qwen2": DECODER | {"num_labels": 2, "pad_token_id": TOKENS.index("<end>")},  # pad is EOS
    "qwen3": DECODER | {"num_labels": 1, "head_dim": 32},
    "bert": BERT | {"num_labels": 1},
    "distilbert": {"dim": 64, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "num_labels": 2},
}
REAL = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)


def scores(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)

    def score(inputs):
        if model.config.model_type != "bert":
            inputs.pop("token_type_ids", None)
        with torch.no_grad():
            logits = model(**inputs).logits[0]
        return (logits if len(logits) == 1 else logits.softmax(0))[-1].item()

    def default(completion):
        if not tokenizer.chat_template:
            return tokenizer(PROMPT, completion, return_tensors="pt")
        turns = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": completion}]
        return tokenizer.apply_chat_template(turns, return_tensors="pt", return_dict=True)

    return {
        "default": [score(default(text)) for text in COMPLETIONS],
        "alone": [score(tokenizer(text, return_tensors="pt")) for text in COMPLETIONS],
    }


def tiny(family, root):
    config = AutoConfig.for_model(family, **(SHAPE | TINY[family]))
    model = AutoModelForSequenceClassification.from_config(config)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    saved = config.to_diff_dict() | {"architectures": [type(model).__name__]}
    folder = write_classifier(root / family, saved, shapes)
    return {"config": saved, "shapes": shapes} | scores(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        recorded = {family: tiny(family, Path(root)) for family in TINY}
    recorded |= {name: scores(name) for name in REAL}
    recorded["versions"] = {"transformers": transformers.__version__, "torch": torch.__version__}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Tiny random classifiers, which the oracle's environment can write too: nothing here is MLX."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

RECORDED = Path(__file__).with_name("reward_scores.json")
TOKENS = ["[PAD]", "[CLS]", "[SEP]", "<end>", "<turn>", *string.printable]
CHAT_TEMPLATE = "[CLS]{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
PROMPT = "How was the film?"
COMPLETIONS = ["Dull.", "A warm, funny and moving story: I loved it!", "It had 2 good scenes."]


def write_classifier(folder, config, shapes):
    """A token is a character."""
    folder.mkdir(parents=True)
    generator, weights = np.random.default_rng(0), {}
    for name, shape in sorted(shapes.items()):
        value = generator.standard_normal(shape, dtype=np.float32)
        is_gain = "norm" in name.lower() and name.endswith("weight")
        weights[name] = value * shape[-1] ** -0.5 + is_gain
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(TOKENS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.add_special_tokens(TOKENS[:5])
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "[CLS]"}
    if config["model_type"] == "bert":
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    elif config["model_type"] != "distilbert":
        settings["chat_template"] = CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder

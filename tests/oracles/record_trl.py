"""Records GRPOTrainer's advantages, losses and whole updates.

pip install trl==1.20.0 peft==0.22.0
python -m tests.oracles.record_trl
"""

import json
import tempfile
from unittest import mock

import numpy as np
import peft
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM, TrainerCallback

from tests.oracles import trl_cases as cases

LIBRARY = f"trl {trl.__version__}, peft {peft.__version__}, torch {torch.__version__}"
ROWS = len(cases.COMPLETIONS)
MICRO_BATCH = 2


def make_trainer(folder, preset, variant, rewards, reward_weights=None):
    """A trainer whose rollouts are the fixed completions."""
    model = Qwen3ForCausalLM(Qwen3Config(**cases.QWEN3))
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(cases.weight(name, parameter.shape))
    vocabulary = {str(token): token for token in range(cases.QWEN3["vocab_size"])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "0")),
        pad_token="0",
        eos_token=str(cases.STOP),
    )
    sampler = cases.logprobs(variant)["sampler"]
    rollout = {
        "prompt_ids": [prompt for prompt in cases.PROMPTS for _ in range(cases.GROUP_SIZE)],
        "completion_ids": cases.COMPLETIONS,
        "logprobs": [row[:n].tolist() for row, n in zip(sampler, cases.LENGTHS, strict=True)],
    }
    settings = trl.GRPOConfig(
        output_dir=folder,
        **cases.TRL_PRESETS[preset],
        **cases.TRAINING,
        beta=variant.beta,
        use_bias_correction_kl=True,
        mask_truncated_completions=variant.mask_truncated,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=3.0,
        reward_weights=reward_weights,
        num_generations=cases.GROUP_SIZE,
        max_completion_length=cases.MAX_TOKENS,
        per_device_train_batch_size=MICRO_BATCH,
        steps_per_generation=ROWS // MICRO_BATCH,
        gradient_accumulation_steps=ROWS // MICRO_BATCH // variant.updates,
        max_steps=variant.updates,
        lr_scheduler_type="constant",
        pad_to_multiple_of=None,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    return trl.GRPOTrainer(
        model,
        processing_class=tokenizer,
        reward_funcs=[lambda values=values, **_: list(values) for values in rewards],
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": ["2"] * len(cases.PROMPTS)}),
        peft_config=peft.LoraConfig(
            r=cases.LORA_R, lora_alpha=cases.LORA_ALPHA, target_modules="all-linear"
        ),
        rollout_func=lambda prompts, trainer: rollout,
    )


def record_loss(folder, preset, variant):
    """TRL's own scoring and loss, with the model's log-probs replaced by the case's."""
    rewards = zip(*cases.REWARDS, strict=True)
    trainer = make_trainer(folder, preset, variant, rewards, list(cases.REWARD_WEIGHTS))
    trainer.model.train()
    batch = trainer._generate_and_score_completions([{"prompt": "2"} for _ in range(ROWS)])
    logprobs = {name: torch.tensor(rows) for name, rows in cases.logprobs(variant).items()}
    # pmetal gives an unscored completion no KL term. This takes TRL's away, and nothing else.
    logprobs["reference"][cases.UNSCORED] = logprobs["policy"][cases.UNSCORED]
    batch["old_per_token_logps"] = logprobs["old"]
    batch["ref_per_token_logps"] = logprobs["reference"]
    policy = logprobs["policy"].requires_grad_()
    trainer.use_vllm = True  # from here on, this only turns on the importance weights
    trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps

    losses = [0.0] * variant.updates
    for first in range(0, ROWS, MICRO_BATCH):
        rows = slice(first, first + MICRO_BATCH)
        inputs = {key: value[rows] if value.ndim else value for key, value in batch.items()}
        passed = policy[rows], torch.zeros_like(policy[rows]), None
        with mock.patch.object(trainer, "_get_per_token_logps_and_entropies", return_value=passed):
            loss = trainer.compute_loss(trainer.model, inputs)
        loss.backward()
        losses[first * variant.updates // ROWS] += loss.item()
    gradients = zip(policy.grad.tolist(), cases.LENGTHS, strict=True)
    return {
        "advantages": digits(batch["advantages"].tolist()),
        "losses": digits(losses),
        "gradients": [digits(row[:length]) for row, length in gradients],
    }


def digits(values):
    return [float(f"{value:.8g}") for value in values]


class Gradients(TrainerCallback):
    """Keeps each update's gradients as they were before clipping."""

    def __init__(self, parameters):
        self.updates, self.latest = [], {}
        for name, parameter in parameters.items():
            parameter.register_post_accumulate_grad_hook(
                lambda parameter, name=name: self.latest.update({name: parameter.grad.clone()})
            )

    def on_pre_optimizer_step(self, *_, **__):
        self.updates.append(dict(self.latest))


def record_update(folder, preset, variant):
    trainer = make_trainer(folder, preset, variant, [cases.UPDATE_REWARDS])
    adapter = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): parameter
        for name, parameter in sorted(trainer.model.named_parameters())
        if parameter.requires_grad
    }
    start = {name: torch.from_numpy(cases.weight(name, p.shape)) for name, p in adapter.items()}
    for name, parameter in adapter.items():
        parameter.data = start[name].clone()
    trainer.add_callback(gradients := Gradients(adapter))
    with mock.patch("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch):
        trainer.train()

    def flat(tensors):
        return torch.cat([tensors[name].flatten() for name in adapter]).numpy()

    return {
        f"{preset}/gradients": np.stack([flat(update) for update in gradients.updates]),
        f"{preset}/change": flat({name: p.data - start[name] for name, p in adapter.items()}),
    }


def main():
    losses, updates = {"library": LIBRARY}, {"library": LIBRARY}
    with tempfile.TemporaryDirectory() as folder:
        for preset in cases.TRL_PRESETS:
            for name, variant in cases.VARIANTS.items():
                losses[f"{preset}/{name}"] = record_loss(folder, preset, variant)
        for preset, variant in cases.UPDATES.items():
            updates |= record_update(folder, preset, variant)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in losses.items()]
    cases.LOSS_FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(cases.UPDATE_FIXTURE, **updates)


if __name__ == "__main__":
    main()

"""inductive-mlxrl, through its import API: its command line has one prompt a step, built in.

This takes its batched rollout, which the command line does not use. When a row stops early, that
rollout starts again one row at a time; the tokens that it discards are not counted.
"""

import time

from benchmarks.trainers.job import (
    LORA_ALPHA,
    LORA_RANK,
    Job,
    Report,
    Step,
    checksum,
    mlx_report,
    serve,
    share_blas,
)


def train(job: Job) -> Report:
    import mlx.core as mx
    from mlx.optimizers import Adam
    from mlxrl.algo import GRPOAlgorithm
    from mlxrl.policy import LoRAConfig, load_policy_with_lora
    from mlxrl.policy.logprobs import pad_token_id_from_tokenizer
    from mlxrl.rollout import SamplingConfig, generate_prefix_cached_group_rollouts
    from mlxrl.train import batch_from_rollouts, optimizer_step

    mx.random.seed(job.seed)
    lora = LoRAConfig(rank=LORA_RANK, scale=LORA_ALPHA / LORA_RANK, grad_checkpoint=job.lean)
    model, tokenizer, _ = load_policy_with_lora(job.model, lora)
    mx.eval(model.parameters())
    pad = pad_token_id_from_tokenizer(tokenizer)
    optimizer, algorithm = Adam(job.learning_rate), GRPOAlgorithm()
    sampling = SamplingConfig(max_tokens=job.max_tokens, temperature=1.0, top_p=1.0, top_k=0)
    on_gpu = mx.default_device() == mx.gpu
    micro_batch = job.micro_batch(on_gpu)

    steps = []
    for first in range(0, len(job.prompts), job.prompts_per_step):
        start = time.perf_counter()
        completions = generate_prefix_cached_group_rollouts(
            model,
            tokenizer,
            job.prompts[first : first + job.prompts_per_step],
            job.group_size,
            sampling,
            use_chat_template=False,
            compile_decode_step=on_gpu,  # on a CPU it cost a little more than it saved
            batch_groups=True,
        )
        rewards = checksum([completion.text for completion in completions])
        batch = batch_from_rollouts(
            model, completions, rewards, job.group_size, pad, algorithm, job.lean, job.beta > 0
        )
        metrics = optimizer_step(
            model, optimizer, batch, job.beta, pad, algorithm, job.lean, micro_batch
        )
        tokens = sum(map(len, batch.completion_token_ids))
        steps.append(Step(time.perf_counter() - start, tokens, len(completions), metrics.kl))
    return mlx_report(model, steps)


if __name__ == "__main__":
    share_blas()
    serve(train)

"""Records what GRPOTrainer makes of scripted episodes with tools and an environment.

pip install trl==1.20.0
python -m tests.oracles.record_trl_tools
"""

import json
import tempfile
from pathlib import Path

import trl
from datasets import Dataset
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM
from trl.chat_template_utils import qwen3_template

from tests import tiny
from tests.oracles import trl_tool_cases as cases


class Scripted(trl.GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *_, **__):
        tokenizer = self._tokenizer
        texts = (cases.next_turn(tokenizer.decode(ids)) + tokenizer.eos_token for ids in prompt_ids)
        return [tokenizer.encode(text)[: cases.MAX_TOKENS] for text in texts], None, None

    def _generate(self, prompts):
        self.generated = super()._generate(prompts)
        return self.generated


def record(folder):
    tiny.write_tokenizer(folder, "qwen2")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.response_template = qwen3_template
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=tiny.VOCAB_SIZE, **shape))
    settings = trl.GRPOConfig(
        output_dir=folder,
        num_generations=2,
        per_device_train_batch_size=2 * len(cases.ROWS),
        max_completion_length=cases.MAX_TOKENS,
        max_tool_calling_iterations=cases.MAX_ITERATIONS,
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    trainer = Scripted(
        model,
        processing_class=tokenizer,
        reward_funcs=[cases.seen],
        args=settings,
        train_dataset=Dataset.from_list(cases.ROWS),
        tools=[cases.multiply, cases.weather],
        environment_factory=cases.Counter,
    )
    model.train()
    trainer._generate_and_score_completions([row for row in cases.ROWS for _ in range(2)])
    prompts, _, masks, *_ = trainer.generated
    logs, metrics = trainer._logs, trainer._metrics["train"]
    episodes = {
        name: {
            "prompt": tokenizer.decode(prompts[2 * number]),
            "mask": "".join(map(str, masks[2 * number])),
            "seen": logs["extra"]["seen"][2 * number],
            "rewards": {reward: values[2 * number] for reward, values in logs["rewards"].items()},
        }
        for number, name in enumerate(cases.SCRIPTS)
    }
    names = [name for name in metrics if name.startswith("tools/")]
    names += ["completions/mean_length", "completions/clipped_ratio"]
    return {
        "library": f"trl {trl.__version__}",
        "metrics": {name: metrics[name][0] for name in names},
        "episodes": episodes,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        recorded = json.dumps(record(scratch), indent=1)
    Path(__file__).with_name("trl_tools.json").write_text(recorded + "\n")

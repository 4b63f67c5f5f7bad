"""Sends `pmetal serve` the same requests all at once, and one by one."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import click
from openai import OpenAI

TARGET = 3.0
TOPICS = ("rivers", "clocks", "bread", "bridges", "bees", "maps", "glass", "trains")
FORMS = ("Write a long essay about {}.", "Tell a long story about {}.")


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--tokens", default=48, show_default=True, help="The most in each reply.")
def main(model: str, tokens: int) -> None:
    """Exits 1 unless 16 requests at once give 3 times the tokens a second."""
    questions = [form.format(topic) for form in FORMS for topic in TOPICS]
    command = [sys.executable, "-m", "pmetal", "serve", "--model", model, "--port", "0", "--json"]
    with subprocess.Popen([*command, "--api-key", "benchmark"], stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout or not (ready := server.stdout.readline()):
                raise click.ClickException("The server did not start.")
            client = OpenAI(base_url=json.loads(ready)["url"], api_key="benchmark", max_retries=0)

            def ask(question: str, most: int = tokens) -> int:
                messages = [{"role": "user", "content": question}]
                reply = client.chat.completions.create(
                    model=model, messages=messages, max_tokens=most, seed=0
                )
                return reply.usage.completion_tokens

            ask("Hello.", 4)  # the first request pays for loading and compiling
            # The server keeps the KV of past prompts, which helps whichever side goes second.
            rates = {}
            for name, clients in {"All at once": len(questions), "One by one": 1}.items():
                began = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    written = sum(pool.map(ask, questions))
                rates[name] = written, time.perf_counter() - began
        finally:
            server.terminate()

    print(f"{model}: {len(questions)} requests of up to {tokens} tokens\n")
    print("| Requests | Tokens | Seconds | Tokens a second |\n|---|---|---|---|")
    for name, (written, seconds) in rates.items():
        print(f"| {name} | {written} | {seconds:.1f} | {written / seconds:.1f} |")
    together, alone = (written / seconds for written, seconds in rates.values())
    print(f"\nAll at once is {together / alone:.2f} times as fast; the target is {TARGET:g}.")
    sys.exit(together / alone < TARGET)


if __name__ == "__main__":
    main()

"""Times `pmetal --help`, beside an interpreter that does nothing."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

TARGET_S = 0.3
RUNS = 20


def seconds(*command: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    script = Path(sys.executable).with_name("pmetal")
    commands = {
        "python -c pass": (sys.executable, "-c", "pass"),
        "pmetal --help": (script, "--help"),
        "pmetal grpo --help": (script, "grpo", "--help"),
    }
    print("| Command | Median, s | Range |\n|---|--:|--:|")
    medians = {}
    for name, command in commands.items():
        times = [seconds(*command) for _ in range(RUNS)]
        medians[name] = statistics.median(times)
        print(f"| `{name}` | {medians[name]:.2f} | {min(times):.2f}-{max(times):.2f} |")
    sys.exit(medians["pmetal --help"] >= TARGET_S)


if __name__ == "__main__":
    main()

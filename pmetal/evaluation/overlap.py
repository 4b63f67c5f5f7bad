"""Tells which problems a model was trained on, from a 64-bit hash of each."""

import base64
import hashlib
import json
from collections.abc import Sequence
from typing import Self

import numpy as np

from pmetal.models.record import TrainingRecord
from pmetal.records import Problem


class ProblemHashes:
    def __init__(self, hashes: np.ndarray) -> None:
        self._hashes = np.unique(hashes)

    @classmethod
    def of(cls, problems: Sequence[Problem], record: TrainingRecord | None) -> Self:
        """Hashes `problems`, and adds those that the model of `record` was trained on."""
        stored = record.problem_hashes if record else None
        earlier = np.frombuffer(base64.b64decode(stored or ""), "<u8")
        return cls(np.concatenate([earlier, _hashes(problems)]))

    def encode(self) -> str:
        return base64.b64encode(self._hashes.astype("<u8").tobytes()).decode()

    def find(self, problems: Sequence[Problem]) -> list[int]:
        """Returns the indices of the problems whose hashes are in this set."""
        return np.flatnonzero(np.isin(_hashes(problems), self._hashes)).tolist()


def _hashes(problems: Sequence[Problem]) -> np.ndarray:
    return np.fromiter(map(problem_hash, problems), "<u8", len(problems))


def problem_hash(problem: Problem) -> int:
    """Hashes a problem's text and images, ignoring spacing and the system prompt."""
    texts = []
    for message in problem.messages:
        if message["role"] != "system":
            content = message.get("content") or ""
            texts += [content] if isinstance(content, str) else [p.get("text", "") for p in content]
    words = " ".join(" ".join(texts).split())
    digest = hashlib.blake2b(words.encode(errors="replace"), digest_size=8)
    if problem.has_environment:
        digest.update(json.dumps(problem.columns, sort_keys=True, default=str).encode())
    for image in problem.images:
        digest.update(image if isinstance(image, bytes) else image.read_bytes())
    return int.from_bytes(digest.digest(), "little")

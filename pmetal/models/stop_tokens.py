"""The tokens that end a reply: those that the configs name, and those that the template writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pmetal.errors import InputError
from pmetal.models.hub import read_optional
from pmetal.models.template import Template
from pmetal.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class StopTokens:
    ids: frozenset[int]
    eos: int
    end_of_turn: int | None  # closes the last reply of a conversation
    end_of_call: int | None  # closes a reply that calls tools, which the conversation continues

    @classmethod
    def find(
        cls, folder: Path, eos: int | None, template: Template, vocabulary: Vocabulary
    ) -> Self:
        def first_token(text: str) -> str:
            found = vocabulary.control_pattern.match(text.lstrip())
            return found[0] if found else ""

        last, earlier = map(first_token, (template.after_reply, template.after_earlier_reply))
        if not last or earlier in template.marks.tokens:  # gpt-oss ends its thinking that way too
            earlier = ""
        calling = next((t for t in vocabulary.control if template.after_call.endswith(t)), "")
        if not last or template.after_reply.rstrip().endswith(calling):
            calling = earlier  # OLMo 3 closes the last turn with EOS, and others with <|im_end|>
        end_of_turn, end_of_earlier, end_of_call = map(
            vocabulary.control.get, (last, earlier, calling)
        )
        found = (eos, end_of_turn, end_of_earlier, end_of_call, *_configured(folder))
        if not (ids := [token for token in found if token is not None]):
            raise InputError(f"{folder} names no EOS token. Add eos_token_id to its config.json.")
        return cls(frozenset(ids), ids[0], end_of_turn, end_of_call)


def _configured(folder: Path) -> list[int]:
    """The EOS token ids that the model's config and generation config name."""
    config = read_optional(folder, "config.json")
    sources = (config, config.get("text_config"), read_optional(folder, "generation_config.json"))
    found = [source.get("eos_token_id") for source in sources if source]
    found = [token for ids in found for token in (ids if isinstance(ids, list) else [ids])]
    return [token for token in found if isinstance(token, int) and token >= 0]

"""The instructions that a run adds to a conversation, and when it leaves them out."""

import re

from pmetal.config.sections import PromptSettings
from pmetal.models.messages import as_parts, joined
from pmetal.models.thinking_marks import TAGS, marks_of_template
from pmetal.models.vocabulary import END_THINK, THINK
from pmetal.records import Message

ASK_FOR_BOX = "Put your final answer in \\boxed{}."
ASK_FOR_THINKING = f"First reason inside {THINK}...{END_THINK}, then give your answer."
_ASK_WITHOUT_TAGS = "First think, then give your answer."

_SEARCHED = 4000  # characters at each end of a long message, where its instructions stand
_ASK = r"\b(?:answer|respond|response|reply|return|output|give|format|write|provide|put|extract)"
_LEAD = r"""\b(?:after|with|by|as|form|format|line|prefix|write)\b[\s:,"'`“‘*]{1,8}"""
_MARKER = r"(?:the )?(?:final )?(?:answer|result)"
_TAG = r"<(?!think|image)([a-z_]{1,20})>"
_OWN_FORMS = (
    # After ####, as for GSM8K, or an example that shows it.
    rf"""{_LEAD}####|["'`“‘]####|^#### ?(?:-?\d[\d,.]*|[<\[{{$].*)$""",
    # On a line such as "Answer: $Answer", as for DAPO. A bare "Answer:" only cues the reply.
    rf"""(?:{_LEAD}|["'`“‘]){_MARKER}(?: ?:| is\b)|{_MARKER}: ?(?:\$[a-z]{{4}}|[<\[{{][a-z])""",
    r"\b(?:last|final|first) line of your\b|\b(?:end|finish|begin|start) your \w+ (?:with|by)\b",
    # In tags or other marks.
    rf"</?(?:final_)?answer>|{_TAG}[\s.…]{{0,5}}</\1>",
    rf"\b(?:in|inside|within|between|using|with) (?:the )?\W?{_TAG}",
    r"\banswer\b[^.\n]{0,20}\b(?:in|inside|within|between) (?:\w+ )?(?:brackets|bold|quotes|tags)",
    # In a data format or a programming language.
    rf"{_ASK}\b[^.\n]{{0,60}}\b(?:json|yaml|xml|csv|sql|code block)\b|\bjson (?:only|format)\b",
    # With nothing around it.
    r"\b(?:answer|respond|reply|return|output) (?:with )?(?:only|just)\b|\band nothing else\b",
    r"\b(?:answer|respond|reply) (?:with|in|using) (?:a single|one) (?:word|number|letter)\b",
)
_OWN_FORM = re.compile("|".join(_OWN_FORMS), re.IGNORECASE | re.MULTILINE)
# Every form above contains one of these. Looking for them first is ten times as fast.
_HINTS = ("####", "<", "answer", "result", "your", "respond", "reply", "return", "output")
_HINTS_OF_DATA = ("json", "yaml", "xml", "csv", "sql", "code block", "nothing else")


def add_instructions(
    messages: list[Message], settings: PromptSettings, instruction: str, ask_to_think: str
) -> list[Message]:
    """Adds the system prompt, unless there is one, and the request for a thinking block.

    A request for a box gives way to any other system prompt. Any other `instruction` is a task's,
    such as its labels, and follows the system prompt. Raw prompts get only --system-prompt.
    """
    is_raw = settings.chat_template == "none"
    system, messages = settings.system_prompt, list(messages)
    has_system = messages[0]["role"] == "system"
    asks_for_box = instruction == ASK_FOR_BOX and system is None and not is_raw and not has_system
    if asks_for_box and not asks_for_own_form(messages):
        system = instruction
    own = (messages[0]["content"] if has_system else system) or ""
    task = task_instruction(instruction, system)
    # A client may have copied the instruction from the model card.
    is_said = any(task in part.get("text", "") for part in as_parts(own))
    requests = ["" if is_said else task, ask_to_think if settings.reasoning_rewards else ""]
    request = "" if is_raw else "\n\n".join(filter(None, requests))
    if not has_system and (system or (request and system is None)):
        messages.insert(0, {"role": "system", "content": system or ""})
    if request:  # with --system-prompt "", the request follows the first question
        at = next((n for n, m in enumerate(messages) if m["role"] in ("system", "user")), 0)
        messages[at] = messages[at] | {"content": joined(messages[at]["content"], request)}
    return messages


def thinking_request(template_source: object) -> str:
    """What --reasoning-rewards asks. It names the tags, unless the template has other marks.

    SmolLM3's template reads "/think" in a system prompt as a switch, and cuts it out of the tag.
    """
    has_tags = marks_of_template(template_source) is TAGS
    is_cut = "/no_think" in str(template_source)
    return ASK_FOR_THINKING if has_tags and not is_cut else _ASK_WITHOUT_TAGS


def task_instruction(instruction: str, system_prompt: str | None) -> str:
    """The part of a run's instruction that every prompt gets. `--system-prompt ""` drops it."""
    return "" if instruction == ASK_FOR_BOX or system_prompt == "" else instruction


def asks_for_own_form(messages: list[Message]) -> bool:
    """Whether the user asks for the answer in some other form than \\boxed{}."""
    asked = [message.get("content") or "" for message in messages if message["role"] == "user"]
    texts = [part.get("text") or "" for content in asked for part in as_parts(content)]
    text = "\n".join(
        t if len(t) <= 2 * _SEARCHED else f"{t[:_SEARCHED]}\n{t[-_SEARCHED:]}" for t in texts
    )
    text = text[-8 * _SEARCHED :].lower()
    if "\\boxed" in text or not any(hint in text for hint in _HINTS + _HINTS_OF_DATA):
        return False
    return bool(_OWN_FORM.search(text))

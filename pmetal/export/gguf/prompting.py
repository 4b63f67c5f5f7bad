"""Makes one Jinja template that gives the prompts of training, with no option set by its user.

It is the training template after a few statements, which fix the thinking mode, supply the system
prompt of a conversation that has none, and add the task's instruction to a client's own.
"""

from datetime import date
from pathlib import Path

from pmetal.config.sections import PromptSettings
from pmetal.export.gguf import refusal
from pmetal.models import template
from pmetal.models.chat import Chat
from pmetal.models.record import TrainingRecord
from pmetal.records import Message, Prompt

SYSTEM: Message = {"role": "system", "content": "SYSTEM0"}
QUESTION: Message = {"role": "user", "content": "USER0"}
CONVERSATION: list[Message] = [
    QUESTION,
    {"role": "assistant", "content": "REPLY0"},
    {"role": "user", "content": "USER1"},
]
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
_IF_NO_SYSTEM = "{%%- if messages and messages[0]['role'] != 'system' -%%}%s{%%- endif -%%}"
_END_SYSTEM_WITH = (
    "{%%- if messages and messages[0]['role'] == 'system' and messages[0]['content'] is string "
    "and %s not in messages[0]['content'] -%%}{%%- set messages = [{'role': 'system', 'content': "
    "messages[0]['content'] + %s}] + messages[1:] -%%}{%%- endif -%%}"
)
# As `template.RAW`, whose filters llama.cpp takes for a template that ignores system messages.
_RAW = "{% for m in messages %}{{ '' if loop.first else '\\n\\n' }}{{ m['content'] }}{% endfor %}"
_EITHER = "{%% if tools %%}\n%s{%% else %%}\n%s{%% endif %%}"
_FOLD_SYSTEM = (
    "{%- if messages | length > 1 and messages[0]['role'] == 'system' -%}"
    "{%- set messages = [{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' "
    "+ messages[1]['content']}] + messages[2:] -%}{%- endif -%}"
)


def trained_chat(source: Path, record: TrainingRecord | None, trust_remote_code: bool) -> Chat:
    """The tokenizer and the prompts of training. Weights with no record get no instruction."""
    if record is None:
        return Chat.load(source, PromptSettings(), trust_remote_code, instruction="")
    settings = PromptSettings(
        system_prompt=record.system_prompt,
        thinking=record.thinking,
        reasoning_rewards=record.reasoning_rewards,
        chat_template="none" if record.is_raw else None,
    )
    options = {"saved_template": record.template, "today": record.date}
    return Chat.load(source, settings, trust_remote_code, instruction=record.instruction, **options)


def sample_prompt(chat: Chat) -> Prompt:
    return chat.prompt(chat.instruct(CONVERSATION), ())


def default_system_prompt(chat: Chat) -> str | None:
    first = chat.instruct([QUESTION])[0]
    return first["content"] if first["role"] == "system" else None


def after_system_prompt(chat: Chat) -> str:
    """What follows a client's own system prompt: the task's instruction, or a request to think."""
    return chat.instruct([SYSTEM, QUESTION])[0]["content"].removeprefix(SYSTEM["content"])


def standalone_template(chat: Chat) -> str:
    source = _RAW if chat.is_raw else chat.template_source
    if isinstance(source, dict):
        default, tools = source.get("default", ""), source.get("tool_use")
        source = (
            _EITHER % (tools.removesuffix("\n"), default.removesuffix("\n")) if tools else default
        )
    lines = []
    if "enable_thinking" in source:  # llama.cpp would turn it on
        lines.append(f"{{%- set enable_thinking = {str(chat.settings.thinks).lower()} -%}}")
    if "bos_token" in source and chat.tokenizer.bos_token is None:  # GGUF always names one
        lines.append("{%- set bos_token = '' -%}")
    if system := default_system_prompt(chat):
        if not chat.is_raw and (token := chat.vocabulary.control_pattern.search(system)):
            raise refusal(
                f"the system prompt has {token[0]!r} as text, which llama.cpp reads as a token"
            )
        added = f"[{{'role': 'system', 'content': {_literal(system)}}}] + messages"
        lines.append(_IF_NO_SYSTEM % f"{{%- set messages = {added} -%}}")
    elif request := chat.instruct([QUESTION])[0]["content"].removeprefix(QUESTION["content"]):
        first = f"{{'role': 'user', 'content': messages[0]['content'] + {_literal(request)}}}"
        lines.append(_IF_NO_SYSTEM % f"{{%- set messages = [{first}] + messages[1:] -%}}")
    if ending := after_system_prompt(chat):
        lines.append(_END_SYSTEM_WITH % (_literal(ending.strip()), _literal(ending)))

    trained = template.Template(chat.tokenizer, source, chat.settings.thinks, date.today())
    for fold in ([], [_FOLD_SYSTEM]):  # a template may have no place for a system message
        # The comment keeps the last `-%}` from stripping the template's own first spaces.
        whole = "\n".join([*lines, *fold, "{# The template of training. #}", source])
        if _prompts_alike(chat, trained, whole):
            return whole
    raise refusal("the chat template gives the prompts of training only with pmetal's help")


def _literal(text: str) -> str:
    return f"'{text.translate(_ESCAPES)}'"


def _prompts_alike(chat: Chat, trained: template.Template, source: str) -> bool:
    """Whether `source`, given only the messages, renders them as `trained` did with pmetal."""
    options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
    try:
        return all(
            chat.tokenizer.apply_chat_template(given, **options)
            == trained.render(chat.instruct(given))
            for given in ([QUESTION], [SYSTEM, QUESTION])
        )
    except Exception:  # a template is a program, and can raise anything
        return False

"""Each family's added tokens, and a chat template that behaves as the family's own does.

`DIALECTS` is keyed by model type. Further keys name a family's other templates.
"""

from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Dialect:
    template: str
    control: tuple[str, ...]  # marked as special in the tokenizer
    eos: str
    second_eos: str  # an EOS token that only generation_config.json names
    pad: str
    bos: str | None = None
    tags: tuple[str, ...] = ()  # single tokens that are not marked as special


_CHATML = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else default_system %}
{%- if tools %}
  {{- '<|im_start|>system\n' + (system + '\n\n' if system else '') + '<tools>' }}
  {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
  {{- '\n</tools>\nCall one in <tool_call></tool_call>.<|im_end|>\n' }}
{%- elif system %}
  {{- '<|im_start|>system\n' + system + '<|im_end|>\n' }}
{%- endif %}
{%- set last = namespace(question=-1) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- set text = m.content if m.content is string else '' %}
  {%- if m.role == 'assistant' %}
    {%- set thought = m.reasoning_content or '' %}
    {%- if thinks and '</think>' in text %}
      {%- set thought = text.split('</think>')[0].split('<think>')[-1].strip('\n') %}
      {%- set text = text.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- '<|im_start|>assistant\n' }}
    {%- if thinks and loop.index0 > last.question and (loop.last or thought) %}
      {{- '<think>\n' + thought + '\n</think>\n\n' }}
    {%- endif %}
    {{- text }}
    {%- for call in m.tool_calls or [] %}
      {%- set f = call.function or call %}
      {{- ('\n' if text or not loop.first else '') + '<tool_call>\n{"name": "' + f.name }}
      {{- '", "arguments": ' + (f.arguments if f.arguments is string else f.arguments | tojson) }}
      {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>\n' + text + '\n</tool_response><|im_end|>\n' }}
  {%- elif m.role == 'user' or not loop.first %}
    {{- '<|im_start|>' + m.role + '\n' + text + '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if thinks and enable_thinking is false %}
    {{- '<think>\n\n</think>\n\n' }}
  {%- endif %}
{%- endif %}"""

_LLAMA = r"""
{{- bos_token }}
{%- for m in messages %}
  {{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}"""

_GEMMA = r"""
{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- if has_system and refuses_system %}{{ raise_exception('There is no system role') }}{% endif %}
{%- for m in (messages[1:] if has_system else messages) %}
  {%- if (m.role == 'user') != (loop.index0 is even) %}
    {{- raise_exception('User and assistant have to take turns') }}
  {%- endif %}
  {{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}
  {{- messages[0].content + '\n\n' if has_system and loop.first else '' }}
  {{- m.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


def _template(name, **variables):
    """A file of `templates/`, with the variables that tell its variants apart."""
    settings = "".join(f"{{%- set {key} = {value!r} %}}" for key, value in variables.items())
    return settings + (Path(__file__).parent / "templates" / f"{name}.jinja").read_text()


_qwen2 = Dialect(
    template="{%- set default_system = 'Be helpful.' %}" + _CHATML,
    control=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    eos="<|im_end|>",
    second_eos="<|endoftext|>",
    pad="<|endoftext|>",
    tags=("<tool_call>", "</tool_call>"),
)
_qwen3 = replace(
    _qwen2,
    template="{%- set thinks = true %}" + _CHATML,
    tags=(*_qwen2.tags, "<tool_response>", "</tool_response>", "<think>", "</think>"),
)
_gemma3 = Dialect(
    template=_GEMMA,
    control=("<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"),
    eos="<eos>",
    second_eos="<end_of_turn>",
    pad="<pad>",
    bos="<bos>",
)
_qwen3_5 = replace(_qwen3, template=_template("qwen3_5"))
_gemma4 = Dialect(
    template=_template("gemma4"),
    control=(
        *("<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"),
        *("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        *("<|tool_response>", "<tool_response|>"),
    ),
    eos="<eos>",
    second_eos="<turn|>",
    pad="<pad>",
    bos="<bos>",
)
_phi3 = Dialect(
    template=_template("phi", gap="\n"),
    control=("<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"),
    eos="<|endoftext|>",
    second_eos="<|end|>",
    pad="<|endoftext|>",
)
_ministral3 = Dialect(
    template=_template("ministral3", default_system="Be helpful."),
    control=(
        *("<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
        *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[SYSTEM_PROMPT]"),
        *("[/SYSTEM_PROMPT]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    eos="</s>",
    second_eos="</s>",
    pad="<pad>",
    bos="<s>",
)
_granite3 = Dialect(
    template=_template("granite3"),
    control=("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"),
    eos="<|end_of_text|>",
    second_eos="<|end_of_text|>",
    pad="<|end_of_text|>",
)
_olmo3 = Dialect(
    template=_template("olmo3"),
    control=("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|pad|>"),
    eos="<|endoftext|>",
    second_eos="<|im_end|>",
    pad="<|pad|>",
    tags=("<functions>", "</functions>", "<function_calls>", "</function_calls>"),
)
_lfm2 = Dialect(
    template=_template("lfm2"),
    control=(
        *("<|pad|>", "<|startoftext|>", "<|im_start|>", "<|im_end|>"),
        *("<|tool_list_start|>", "<|tool_list_end|>", "<|tool_call_start|>", "<|tool_call_end|>"),
        *("<|tool_response_start|>", "<|tool_response_end|>"),
    ),
    eos="<|im_end|>",
    second_eos="<|im_end|>",
    pad="<|pad|>",
    bos="<|startoftext|>",
)
_lfm2_5 = replace(_lfm2, template=_template("lfm2_5"), tags=("<think>", "</think>"))
DIALECTS = {
    "llama": Dialect(
        template=_LLAMA,
        control=(
            "<|begin_of_text|>",
            "<|end_of_text|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
            "<|eot_id|>",
        ),
        eos="<|eot_id|>",
        second_eos="<|end_of_text|>",
        pad="<|eot_id|>",
        bos="<|begin_of_text|>",
    ),
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
    "gemma2": replace(_gemma3, template="{%- set refuses_system = true %}" + _GEMMA),
    "gemma4": _gemma4,
    "gemma4_text": _gemma4,
    "gemma4_large": replace(_gemma4, template=_template("gemma4", closes=True)),
    "smollm3": replace(
        _qwen3,
        template=_template("smollm3"),
        control=("<|end_of_text|>", "<|im_start|>", "<|im_end|>"),
        second_eos="<|im_end|>",
        pad="<|im_end|>",
    ),
    "phi3": _phi3,
    "phi4_mini": replace(
        _phi3, template=_template("phi", gap=""), tags=("<|tool_call|>", "<|/tool_call|>")
    ),
    "mistral3": _ministral3,
    "ministral3": _ministral3,
    "ministral3_reasoning": replace(
        _ministral3,
        template=_template(
            "ministral3", default_system="Draft in [THINK][/THINK].", marks=("[THINK]", "[/THINK]")
        ),
    ),
    "granite": _granite3,
    "granitemoe": _granite3,
    "granitemoehybrid": replace(
        _granite3,
        template=_template("granite4"),
        control=_granite3.control[:3],
        tags=_qwen3.tags,
    ),
    "olmo3": _olmo3,
    "olmo3_think": replace(_olmo3, template=_template("olmo3", thinks=True)),
    "lfm2": _lfm2,
    "lfm2_5": _lfm2_5,
    "lfm2_moe": _lfm2_5,
    "gpt_oss": Dialect(
        template=_template("gpt_oss"),
        control=(
            *("<|startoftext|>", "<|endoftext|>", "<|return|>", "<|constrain|>", "<|channel|>"),
            *("<|start|>", "<|end|>", "<|message|>", "<|call|>"),
        ),
        eos="<|return|>",
        second_eos="<|endoftext|>",  # the first release's list has no <|call|>
        pad="<|endoftext|>",
    ),
}

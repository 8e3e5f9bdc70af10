"""onebee's own chat template, for a base that has none: ChatML, with tools and reasoning in Qwen3's form, which vLLM
and llama.cpp parse."""

import re

from support.errors import UserError

# `thinks` is set for a model that is tuned on reasoning. Only such a model has seen the empty block that switches
# thinking off, so for any other the switch does nothing.
CHATML = r"""{%- set thinks = false %}
{%- set ns = namespace(last_question=-1) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}
        {%- set ns.last_question = loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- if messages[0].role == 'system' %}
        {{- messages[0].content + '\n\n' }}
    {%- endif %}
    {{- '# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' }}
    {{- 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson }}{{ '\n' }}
    {%- endfor %}
    {{- '</tools>\n\nFor each function call, return a json object with function name and arguments within ' }}
    {{- '<tool_call></tool_call> XML tags:\n<tool_call>\n' }}
    {{- '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- set text = message.content or '' %}
    {%- if message.role == 'assistant' %}
        {%- set reasoning = message.reasoning_content or '' %}
        {%- if thinks and text.startswith('<think>') and '</think>' in text %}
            {%- set reasoning = text.split('</think>')[0].split('<think>')[-1] %}
            {%- set text = text.split('</think>')[-1].lstrip('\n') %}
        {%- endif %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index0 > ns.last_question and (reasoning or (thinks and loop.last)) %}
            {{- '<think>\n' + reasoning.strip('\n') + '\n</think>\n\n' }}
        {%- endif %}
        {{- text }}
        {%- for call in message.tool_calls or [] %}
            {%- set function = call.function or call %}
            {{- '\n' if text or not loop.first else '' }}
            {{- '<tool_call>\n{"name": "' + function.name + '", "arguments": ' }}
            {{- function.arguments if function.arguments is string else function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif message.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}
            {{- '<|im_start|>user' }}
        {%- endif %}
        {{- '\n<tool_response>\n' + text + '\n</tool_response>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {{- '<|im_end|>\n' }}
        {%- endif %}
    {%- elif not (tools and loop.first and message.role == 'system') %}
        {{- '<|im_start|>' + message.role + '\n' + text + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if thinks and enable_thinking is defined and not enable_thinking %}
        {{- '<think>\n\n</think>\n\n' }}
    {%- endif %}
{%- endif %}"""

# What onebee 0.2 stored with its models. It renders plain chats as CHATML does.
PLAIN_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def own_template(turn_end: str, starts_with_bos: bool, thinks: bool = False) -> str:
    template = CHATML.replace("<|im_end|>", turn_end)
    if thinks:
        template = template.replace("set thinks = false", "set thinks = true")
    return "{{- bos_token }}\n" + template if starts_with_bos else template


def modelfile(gguf_name: str, turn_end: str | None) -> str:
    """Ollama runs no Jinja, so it needs our template in Go's syntax. With no `turn_end`, it picks one of its own."""
    if not turn_end:
        return f"FROM ./{gguf_name}\n"
    if not re.fullmatch(r"[\w<>|/｜▁\[\]]+", turn_end):
        raise UserError(f"the end token {turn_end!r} cannot be written into a Modelfile. Export without --gguf.")
    turns = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}" + turn_end + "\n{{ end }}"
    return f'FROM ./{gguf_name}\nTEMPLATE """{turns}<|im_start|>assistant\n"""\n'

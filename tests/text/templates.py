"""Small chat templates, each with a habit of a real one. [[ and ]] stand round what is scored."""

_CHATML = """
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- set ns = namespace(last=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role != 'assistant' %}
    {{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% continue %}
  {%- endif %}
  {{- '<|im_start|>assistant\n' }}[[
  {%- if loop.index0 > ns.last %}
    {{- '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}
  {{- '<|im_end|>\n' }}]]
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
_LOOP = "{%% for m in messages %%}{%% if m.role == 'assistant' %%}%s"
_LOOP += "{%% else %%}%s{%% endif %%}%s{%% endfor %%}%s"
_ASKING = "{%% if add_generation_prompt %%}%s{%% endif %%}"

TEMPLATES = {
    "drops earlier reasoning": _CHATML,
    "trims, and writes BOS": "{{ bos_token }}"
    + _LOOP
    % (
        "{{ '<|im_start|>model\n\n' }}[[{{ m.content | trim }}<|im_end|>]]",
        "{{ '<|im_start|>user\n\n' + m.content | trim }}<|im_end|>",
        "",
        _ASKING % "{{ '<|im_start|>model\n\n' }}",
    ),
    "has no header": _LOOP
    % ("[[ {{ m.content }} {{ eos_token }}]]", "[INST] {{ m.content }} [/INST]", "", ""),
    "has no special tokens": _LOOP
    % (
        "{{ '### Response:\n\n' }}[[{{ m.content + '\n---\n' }}]]",
        "{{ '### Instruction:\n' + m.content + '\n\n' }}",
        "",
        _ASKING % "{{ '### Response:\n\n' }}",
    ),
    "has no generation prompt": _LOOP
    % ("Bot:[[ {{ m.content + eos_token }}]]", "{{ 'You: ' + m.content + '\n' }}", "", ""),
    "prompts within its loop": _LOOP
    % (
        "{{ '<|bot|>\n' }}[[{{ m.content + eos_token }}]]",
        "{{ '<|you|>\n' + m.content + eos_token }}",
        "{% if loop.last and add_generation_prompt %}{{ '<|bot|>\n' }}{% endif %}",
        "",
    ),
    "ends with EOS after its loop": _LOOP
    % (
        "<bot>[[{{ m.content }}<end>]]",
        "<you>{{ m.content }}<end>",
        "",
        "{% if add_generation_prompt %}<bot>{% else %}[[{{ eos_token }}]]{% endif %}",
    ),
    "loops over numbers": "{% for i in range(messages | length) %}{% set m = messages[i] %}"
    "{% if m.role == 'assistant' %}A:[[{{ m.content + eos_token }}]]"
    "{% else %}Q:{{ m.content }};{% endif %}{% endfor %}" + _ASKING % "A:",
}


def stock(name):
    return TEMPLATES[name].replace("[[", "{# #}").replace("]]", "{# #}")


def marked(name):
    return TEMPLATES[name].replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*contents):
    """The user and the assistant take turns."""
    return [said(("user", "assistant")[i % 2], content) for i, content in enumerate(contents)]


CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<é>"}}]
# No digit follows two blanks, where transformers departs from SmolLM2's tokenizer.json.
RECORDS = [
    {"messages": chat("Hi", "Hello!")},
    {"messages": [said("system", "Be brief."), *chat("Hi", "<b>é日本🙂</b>", "model", "model")]},
    {"messages": chat("  Hi \n", "\n  Hello \n", "Hello", " Hello", "?", "")},
    {
        "messages": [said("user", "Is it 4?"), said("assistant", "four", reasoning="two and two")]
        * 2
    },
    {
        "messages": [
            said("user", "Weather?"),
            said("assistant", "", tool_calls=[CALL], name=None),
            said("tool", "Warm: 21"),
            said("assistant", "It is 21."),
        ],
        "tools": TOOLS,
    },
]

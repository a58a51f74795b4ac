"""Turns the `conv_template` record of an MLC-LLM config into Jinja."""

import json
from collections.abc import Callable

import pydantic

from llmc.conv_templates.named import MLC_OPENING, Template

_BODY = """\
{%- set has_system = messages[0].role == 'system' %}
{%- set system_message = messages[0].content if has_system else form.system_message %}
{%- set system = form.system_template.replace('{system_message}', system_message) %}
{{- form.prefix + system }}
{%- for message in form.examples + (messages[1:] if has_system else messages) | list %}
    {%- if message.role not in form.roles %}
        {{- raise_exception('there is no place here for the role ' + message.role) }}
    {%- endif %}
    {%- if form.add_role_after_system_message or not system or not loop.first %}
        {{- form.roles[message.role] + form.role_content_sep }}
    {%- endif %}
    {%- set slot = '{' + message.role + '_message}' %}
    {%- set forgets = form.strip_reasoning_in_history and message.role == 'assistant' and not loop.last %}
    {%- set content = message.content.split('</think>')[-1].lstrip('\\n') if forgets else message.content %}
    {{- form.role_templates.get(message.role, slot).replace(slot, content) }}
    {{- form.seps[-1 if message.role == 'assistant' else 0] }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- form.roles.assistant + form.role_empty_sep }}
{%- endif %}
"""


class Conversation(pydantic.BaseModel):
    name: str | None = None
    system_template: str = "{system_message}"
    system_message: str = ""
    system_prefix_token_ids: list[pydantic.NonNegativeInt] | None = None
    add_role_after_system_message: bool = True
    roles: dict[str, str]
    role_templates: dict[str, str] = {}
    messages: list[tuple[str, str]] = []
    seps: list[str] = pydantic.Field(min_length=1, max_length=2)
    role_content_sep: str = ""
    role_empty_sep: str = ""
    stop_str: list[str] = []
    stop_token_ids: list[int] = []
    strip_reasoning_in_history: bool = False

    def template(self, spell: Callable[[int], str | None]) -> Template:
        """`spell` gives a special token's text."""
        form = self.model_dump(exclude={"name", "system_prefix_token_ids", "messages", "stop_str", "stop_token_ids"})
        form["prefix"] = "".join(spell(token) or "" for token in self.system_prefix_token_ids or ())
        form["examples"] = [{"role": role, "content": content} for role, content in self.messages]
        literal = json.dumps(form, ensure_ascii=False, indent=4).replace("{function_string}", "")
        return Template(self.name or "mlc", f"{MLC_OPENING}{literal} %}}\n{_BODY}", tuple(filter(None, self.stop_str)))

"""A conversation to its text, and the spans of that text that have loss.

A message may spell a control token. It must stay text, or content could forge a turn. So an escape
is put into each such spelling before the template runs: a character that keeps it from being found,
and that is taken out again once the text has been cut at the true control tokens.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import msgspec

from feedline.corpus.chats import Conversation, Message
from feedline.corpus.records import BadRecord
from feedline.errors import printable
from feedline.tokenizing.chat.derived_mask import DerivedMask
from feedline.tokenizing.chat.probing import roles_that_show
from feedline.tokenizing.chat.template import DATE_VARIABLE, ChatTemplate, Rendered
from feedline.tokenizing.control_tokens import any_of
from feedline.tokenizing.tokenizer_json.special import is_markup

ESCAPE = "\ud802"  # a lone surrogate, which no record can hold

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALL_FIELDS = ("tool_calls", "function_calls", "function_call")  # the usual, OLMo's, and the old
_PLAIN_NAME = re.compile(r"[\w-]+", re.ASCII)


class Renderer:
    """For one template. It raises `BadRecord` for a conversation that it cannot render rightly."""

    def __init__(
        self,
        template: ChatTemplate,
        probe_variables: dict[str, Any],
        *,
        control_tokens: Collection[str],
        added: re.Pattern[str],
        eos: str,
    ) -> None:
        self._template = template
        self._probe_variables = probe_variables
        self._added = added
        self._eos = eos
        self._control = re.compile(any_of(list(filter(is_markup, control_tokens))))
        self._roles = {*_USUAL_ROLES, *re.findall(r"""(?=['"](\w+)['"])""", template.source)}
        self._roles_with_parts = roles_that_show(template, probe_variables, in_parts=True)
        self._roles_with_strings = roles_that_show(template, probe_variables, in_parts=False)
        words = set(re.findall(r"\w+", template.source))
        self._unknown_call_fields = [field for field in _CALL_FIELDS if field not in words]
        self._derived_mask = lru_cache(maxsize=64)(self._derive_mask)

    def check(self) -> None:
        """Refuse now what would be refused for every conversation."""
        if not self._template.has_generation_tags:
            self._derived_mask(b"")

    def render(self, conversation: Conversation) -> Rendered:
        variables = self._variables_of(conversation)
        messages = conversation.messages
        is_plain = not variables and self._are_plain(messages)
        if not is_plain:
            messages = [self._fitted(message, n) for n, message in enumerate(messages, 1)]
        rendered = self._template.render(messages, variables)
        if not is_plain:
            escaped = self._escaped([messages, variables])
            if escaped != [messages, variables]:
                messages, variables = escaped
                rendered = self._render_escaped(messages, variables, rendered.text)

        spans = rendered.spans
        prompt = messages[: conversation.prompt_messages]
        in_prompt = sum(message["role"] == "assistant" for message in prompt) if prompt else 0
        if not self._template.has_generation_tags:
            own = msgspec.json.encode(conversation.variables) if conversation.variables else b""
            spans = self._derived_mask(own).spans(messages, variables, rendered)
        elif in_prompt:
            prompt_spans = self._template.render(prompt, variables, generation_prompt=True).spans
            in_prompt = len(prompt_spans)
            roles_at_seam = [message["role"] for message in messages[len(prompt) - 1 :][:2]]
            if roles_at_seam == ["assistant", "assistant"] and spans[:in_prompt] != prompt_spans:
                raise BadRecord(
                    "the prompt ends with the assistant's message, and the chat template joins "
                    "the completion to it, so the loss cannot be kept to the completion. Move "
                    "that message into the completion."
                )
        if not is_plain:
            _check_calls_are_written(messages, rendered.text)
        return Rendered(rendered.text, spans[in_prompt:])

    def _derive_mask(self, own_variables: bytes) -> DerivedMask:
        variables = self._probe_variables | msgspec.json.decode(own_variables or b"{}")
        return DerivedMask(self._template, variables, self._added, self._eos)

    def _variables_of(self, conversation: Conversation) -> dict[str, Any]:
        variables = dict(conversation.variables or ())
        if DATE_VARIABLE in variables:
            raise BadRecord(f"only --chat-option can set {DATE_VARIABLE}.")
        if conversation.tools is not None:
            variables["tools"] = conversation.tools
        return variables

    def _are_plain(self, messages: list[Message]) -> bool:
        """Whether they need neither fitting nor escapes, as most do not."""
        for message in messages:
            content = message.get("content")
            if len(message) != 2 or type(content) is not str:
                return False
            if message["role"] not in self._roles_with_strings or self._control.search(content):
                return False
        return True

    def _fitted(self, message: Message, number: int) -> Message:
        """With its content in a form that the template writes out: a string, or text parts."""
        role = message["role"]
        if role not in self._roles:
            raise BadRecord(
                f'message {number} has the role "{printable(role[:40])}", which the chat template '
                f"does not know. The usual roles are: {', '.join(_USUAL_ROLES)}."
            )
        call_fields = [field for field in _CALL_FIELDS if message.get(field)]
        if call_fields and all(field in self._unknown_call_fields for field in call_fields):
            raise _calls_left_out(number, call_fields[0])
        content = message.get("content")
        if isinstance(content, list):
            texts = [part["text"] for part in content]
            if role in self._roles_with_parts and not self._spell_token_together(texts):
                return message
            content = "".join(texts)
        if not isinstance(content, str):
            return message
        if role in self._roles_with_parts and role not in self._roles_with_strings:
            return message | {"content": [{"type": "text", "text": content}]}
        return message | {"content": content}

    def _spell_token_together(self, texts: list[str]) -> bool:
        """Whether a control token appears only once the parts are joined, trimmed or not."""
        joined = "".join(text.strip() for text in texts)
        apart = sum(len(self._control.findall(text)) for text in texts)
        return len(self._control.findall(joined)) > apart

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            if value.isidentifier():  # a name like "mask" is no attempt at <mask>
                return self._escaped_text(value)
            # Templates write names as in <function=NAME>, which would complete "<|im_end|".
            return self._escaped_text(f"<{value}>")[1:-1]
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return value

    def _escaped_text(self, text: str) -> str:
        while self._control.search(text):  # again, for spellings that overlap
            text = self._control.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
        return text

    def _render_escaped(
        self, messages: list[Message], variables: dict[str, Any], true_text: str
    ) -> Rendered:
        rendered = self._template.render(messages, variables)
        if rendered.text.replace(ESCAPE, "") != true_text:
            raise BadRecord(
                "a message spells a control token, and the chat template acts on it, so it cannot "
                "be kept as text. Take the token out of the message."
            )
        return rendered


def _check_calls_are_written(messages: list[Message], text: str) -> None:
    """Some templates know tool calls, and still pass them over, as beside content."""
    for number, message in enumerate(messages, 1):
        if message.get("function_calls"):
            continue  # a template that knows both fields writes one
        for call in message.get("tool_calls", ()):
            function = call.get("function")
            name = function.get("name") if isinstance(function, dict) else None
            # A template may quote any other name in a way of its own.
            if isinstance(name, str) and _PLAIN_NAME.fullmatch(name) and name not in text:
                raise _calls_left_out(number, "tool_calls")


def _calls_left_out(number: int, field: str) -> BadRecord:
    return BadRecord(
        f"message {number} has {field}, which the chat template would leave out. Give one that "
        "writes such calls with --chat-template."
    )

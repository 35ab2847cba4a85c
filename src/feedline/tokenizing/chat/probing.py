"""Learning a template's habits from made-up conversations, before any record is read."""

import contextlib
import re
from typing import Any

from feedline.corpus.chats import Message
from feedline.corpus.records import BadRecord
from feedline.tokenizing.chat.template import ChatTemplate

# No template writes these, and none trims them or changes their case.
INSTRUCTION = "§0§"
QUESTION = "§1§"
ANSWER = "§2§"

LOOKS_LIKE_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>")

TOOL = {
    "type": "function",
    "function": {
        "name": "wait",
        "description": "Wait.",
        "parameters": {"type": "object", "properties": {}},
    },
}

_SYSTEM = {"role": "system", "content": INSTRUCTION}
_USER = {"role": "user", "content": QUESTION}
_ASSISTANT = {"role": "assistant", "content": ANSWER}
_TOOL_RESULT = {"role": "tool", "content": "§5§"}


def probes(template: ChatTemplate, variables: dict[str, Any]) -> list[list[Message]]:
    """Of one and two exchanges, without and with a system message: those that it renders.

    Raises `BadRecord` if there is none.
    """
    rendered = []
    failures = []
    for start in ([], [_SYSTEM]):
        for exchanges in (1, 2):
            messages = start + [_USER, _ASSISTANT] * exchanges
            try:
                template.render(messages, variables)
                rendered.append(messages)
            except BadRecord as error:
                failures.append(error)
    if not rendered:
        raise failures[0]
    return rendered


def roles_that_show(template: ChatTemplate, variables: dict[str, Any], in_parts: bool) -> set[str]:
    """The roles whose content it writes out in full, if given a string or else text parts.

    Given parts, many templates fail, but some write nothing and some write Python's `[{'type': `.
    """
    roles = set()
    for messages in ([_USER, _ASSISTANT], [_SYSTEM, _USER, _ASSISTANT]):
        for place, message in enumerate(messages):
            content: Any = "§3§§4§"
            if in_parts:
                content = [{"type": "text", "text": "§3§"}, {"type": "text", "text": "§4§"}]
            changed = [*messages[:place], message | {"content": content}, *messages[place + 1 :]]
            with contextlib.suppress(BadRecord):
                if re.search(r"§3§\s*§4§", template.render(changed, variables).text):
                    roles.add(message["role"])
    return roles


def turn_tokens(
    template: ChatTemplate, variables: dict[str, Any], added: re.Pattern[str]
) -> set[str]:
    """The added tokens that begin and end turns. DeepSeek's are not marked as special.

    They are those on either side of the user's text, the one after the assistant's, and those
    that only a system message or a tool's result brings. Qwen's `<tool_response>` is not among
    them: it stands within a user's turn, and its template looks for it in messages.
    """
    try:
        text = template.render(probes(template, variables)[0], variables).text
    except BadRecord:
        return set()
    before_question, _, after_question = text.partition(QUESTION)
    after_answer = text.partition(ANSWER)[2]
    beside = {
        *added.findall(before_question)[-1:],
        *added.findall(after_question)[:1],
        *added.findall(after_answer)[:1],
    }
    usual = set(added.findall(text))
    for messages in ([_SYSTEM, _USER, _ASSISTANT], [_USER, _ASSISTANT, _TOOL_RESULT]):
        with contextlib.suppress(BadRecord):
            written = set(added.findall(template.render(messages, variables).text))
            beside.update(filter(LOOKS_LIKE_TOKEN.fullmatch, written - usual))
    return {token for token in beside if "think" not in token}  # reasoning is part of an answer

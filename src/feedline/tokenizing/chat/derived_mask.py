"""Finding the assistant's text where a template has no `{% generation %}` tags.

A turn is what the template's loop writes for one message. The assistant's text is its turn without
the header, and the header is what the template writes to prompt the model for an answer. That also
holds where a template rewrites earlier turns, as Qwen3's does, and needs one rendering.

Not every template is built so. Made-up conversations show whether this one is, as long as user and
assistant take turns. Any other conversation is checked by rendering it again.
"""

import re
from typing import Any

from feedline.corpus.chats import Message
from feedline.corpus.records import BadRecord
from feedline.tokenizing.chat.probing import ANSWER, INSTRUCTION, QUESTION, probes
from feedline.tokenizing.chat.template import ChatTemplate, Rendered, Span

WAY_OUT = (
    "Give --chat-template a copy of the template that has {% generation %} and "
    "{% endgeneration %} around the assistant's text. TRL ships such copies for many models."
)

_TRACER = "\ud801"  # a lone surrogate, which no record can hold
_CONTEXT_CHARACTERS = 16
_HEADER_CUTS = re.compile(r"(?<=[>\]\n])|(?=<)")


class UncertainError(BadRecord):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the assistant's text cannot be told for certain: {reason}. {WAY_OUT}")


class DerivedMask:
    """For one template with one set of variables, since those can change the header."""

    def __init__(
        self, template: ChatTemplate, variables: dict[str, Any], added: re.Pattern[str], eos: str
    ) -> None:
        """`added` finds the tokenizer's added tokens."""
        self._template = template
        self._added = added
        self._eos = eos
        conversations = probes(template, variables)
        renderings = [template.render(messages, variables) for messages in conversations]
        for messages, rendered in zip(conversations, renderings, strict=True):
            self._check_probe(messages, rendered)
        turn_start = renderings[0].spans[0][0]
        self._prompt = template.render(conversations[0][:-1], variables, True).text[turn_start:]
        self._headers = self._find_headers(renderings)
        for messages, rendered in zip(conversations, renderings, strict=True):
            for place, (start, _) in zip(_answers_in(messages), rendered.spans, strict=True):
                self._check_turn_start(messages[:place], variables, rendered.text, start)

    def spans(
        self, messages: list[Message], variables: dict[str, Any], rendered: Rendered
    ) -> list[Span]:
        """One for each message of the assistant."""
        text, turns = rendered
        answers = _answers_in(messages)
        if len(turns) != len(answers):
            raise UncertainError("the template does not write one turn for each of its messages")
        spans = []
        for place, (start, end) in zip(answers, turns, strict=True):
            for header in self._headers:
                if text.startswith(header, start, end):
                    spans.append((start + len(header), end))
                    break
            else:
                raise UncertainError(f"message {place + 1} does not begin as an answer does")
        if not _takes_turns(messages):
            self._check_unusual(messages, variables, rendered)
        if answers and answers[-1] == len(messages) - 1 and self._is_end_token(text[end:]):
            spans[-1] = (spans[-1][0], len(text))
        return spans

    def _is_end_token(self, rest: str) -> bool:
        """Some templates write the end token after their loop."""
        return bool(self._eos) and rest.strip() == self._eos

    def _find_headers(self, renderings: list[Rendered]) -> list[str]:
        """The prompt, and then as much of it as every turn begins with.

        A prompt may go on into the answer, as with `<think>`, which not every turn has.
        """
        leads = [
            text[start : text.index(ANSWER, start)]
            for text, turns in renderings
            for start, _ in turns
        ]
        if not self._prompt:
            if "".join(leads).strip():
                raise UncertainError("the template writes no prompt for an answer")
            return [""]
        header = self._prompt.partition("<think>")[0]
        cuts = {len(self._prompt), len(header)}
        cuts.update(cut.start() for cut in _HEADER_CUTS.finditer(header))
        starts = [self._prompt[:cut] for cut in sorted(cuts - {0}, reverse=True)]
        shared = next((s for s in starts if all(lead.startswith(s) for lead in leads)), None)
        if shared is None:
            raise UncertainError("the template's prompt for an answer is not how its answers begin")
        headers = [self._prompt, shared]
        # Around empty reasoning, the prompt's last line feed and the next one are a single token.
        if self._prompt.endswith("\n") and leads[0].startswith(self._prompt + "\n"):
            headers.insert(0, self._prompt + "\n")
        return headers

    def _check_probe(self, messages: list[Message], rendered: Rendered) -> None:
        """Each of the assistant's turns holds its answer, its ending, and nothing of others."""
        text, turns = rendered
        if len(turns) != len(_answers_in(messages)) or text.count(ANSWER) != len(turns):
            raise UncertainError("the template does not write each answer in one pass of a loop")
        opening_tokens = self._added.findall(text.partition(QUESTION)[0])[-1:]
        for start, end in turns:
            turn = text[start:end]
            if ANSWER not in turn or QUESTION in turn or INSTRUCTION in turn:
                raise UncertainError("the template writes several messages in one pass of its loop")
            ending = turn.partition(ANSWER)[2]
            tokens = self._added.findall(ending)
            rest = text[end:]
            if not tokens and self._added.match(rest.lstrip()) and not self._is_end_token(rest):
                raise UncertainError("the token that ends an answer is written with the next turn")
            goes_on = tokens and not ending.rstrip().endswith(tokens[-1])
            if goes_on or set(opening_tokens) & set(tokens[1:]):
                raise UncertainError("the template begins the next turn together with an answer")

    def _check_turn_start(
        self, earlier: list[Message], variables: dict[str, Any], text: str, start: int
    ) -> None:
        """Asked for an answer to the earlier messages, the template must stop in this turn."""
        if not earlier and self._prompt:
            return  # it cannot be asked, and the turn is known to begin with the header
        expected = text[max(start - _CONTEXT_CHARACTERS, 0) : start] + self._prompt
        try:
            agrees = self._template.render(earlier, variables, True).text.endswith(expected)
        except BadRecord:
            agrees = False
        if not agrees:
            raise UncertainError(f"the template prompts for message {len(earlier) + 1} otherwise")

    def _check_unusual(
        self, messages: list[Message], variables: dict[str, Any], rendered: Rendered
    ) -> None:
        checked_roles = set()
        for place, (start, _) in zip(_answers_in(messages), rendered.spans, strict=True):
            role_before = messages[place - 1]["role"] if place else None
            if role_before not in checked_roles:
                checked_roles.add(role_before)
                self._check_turn_start(messages[:place], variables, rendered.text, start)
        traced = [m if m["role"] == "assistant" else m | {"content": _traced(m)} for m in messages]
        text, turns = self._template.render(traced, variables)
        if any(_TRACER in text[start:end] for start, end in turns):
            raise UncertainError("the template writes other messages within the assistant's turn")


def _answers_in(messages: list[Message]) -> list[int]:
    return [place for place, message in enumerate(messages) if message["role"] == "assistant"]


def _takes_turns(messages: list[Message]) -> bool:
    """Whether it is like the made-up conversations."""
    roles = [message["role"] for message in messages]
    if roles[0] == "system":
        del roles[0]
    return roles == ["user", "assistant"] * (len(roles) // 2)


def _traced(message: Message) -> Any:
    """Its content, changed so that it can be found wherever the template writes it."""
    content = message.get("content", "")
    if isinstance(content, list):
        return [*content, {"type": "text", "text": _TRACER}]
    return content | {_TRACER: _TRACER} if isinstance(content, dict) else content + _TRACER

"""Running a chat template as transformers does, and noting which of its text is the assistant's.

The template is changed before it is compiled, so that it writes a marker wherever that changes. In
a template with `{% generation %}` tags, the markers stand for those. In any other, they enclose
what its loop over the messages writes for each message of the assistant. A marker begins with a
lone surrogate, which no record can hold.
"""

import datetime
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from feedline.corpus.chats import Message
from feedline.corpus.records import BadRecord
from feedline.errors import FeedlineError, printable
from feedline.tokenizing.chat.finding import MAX_TEMPLATE_BYTES, TemplateSource

DATE_VARIABLE = "strftime_now"
DEFAULT_DATE = "2025-01-01"

Span = tuple[int, int]  # of characters: the first, and the one after the last

_MARKER = "\ud800"
_OPEN = _MARKER + "1"
_CLOSE = _MARKER + "0"
_MARKER_FILTER = "feedline_marker"
_SURROGATE_ESCAPE = re.compile(r"\\(u|U0000)[dD][89a-fA-F]")
_LOOP_ATTRIBUTES = frozenset(["first", "last", "index", "index0"])
_DICT_ATTRIBUTES = frozenset(dir(dict))
# What these write is a value, which the template may go on to cut or to measure.
_CAPTURING = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # in order, and none is empty


class ChatTemplate:
    def __init__(self, source: TemplateSource, variables: dict[str, Any]) -> None:
        self.name = source.name
        self.source = source.text
        environment = _Sandbox()
        try:
            _check_source(source.text)
            tree = environment.parse(source.text)
            self.variable_names = jinja2.meta.find_undeclared_variables(tree)
            self.has_generation_tags = _check_generation_tags(tree)
            if not self.has_generation_tags:
                _mark_loops(tree)
            tree.set_environment(environment)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
            place = (
                f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            )
            raise FeedlineError(
                f"The chat template of {self.name}{place}: {printable(str(error)).rstrip('.')}. "
                "Mend it, or give another with --chat-template."
            ) from None
        self._variables = {**environment.globals, "tools": None, "documents": None, **variables}
        self._variables[DATE_VARIABLE] = _date(variables.get(DATE_VARIABLE, DEFAULT_DATE))

    def render(
        self, messages: list[Message], variables: dict[str, Any], generation_prompt: bool = False
    ) -> Rendered:
        """`variables` are those of one conversation, such as its tools."""
        values = self._variables | variables
        values["messages"] = messages
        values["add_generation_prompt"] = generation_prompt
        try:
            # `Template.render` does the same, but copies the variables several times.
            context = self._template.new_context(values, shared=True)
            first, *marked = "".join(self._template.root_render_func(context)).split(_MARKER)
        except MemoryError:
            raise
        except Exception as error:  # a template can meet any error of Python's
            verb = "refuses it" if isinstance(error, _Refusal) else "fails on it"
            cause = printable(str(error)[:300]).rstrip(".")
            raise BadRecord(f"the chat template {verb}: {cause}.") from None
        parts = [first]
        spans = []
        end = len(first)
        for part in marked:
            start = end
            end += len(part) - 1
            parts.append(part[1:])
            if end > start and part[0] == "1":
                spans.append((start, end))
        return Rendered("".join(parts), spans)


class _Refusal(Exception):
    """The template has called `raise_exception`."""


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        # As in transformers, what is set between the tags is not seen after them.
        return nodes.Scope([_writing(_OPEN), *body, _writing(_CLOSE)]).set_lineno(line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """transformers' settings, filter and functions, but nothing that gives a result by chance."""

    def __init__(self) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json
        self.filters[_MARKER_FILTER] = _marker_for
        self.globals["raise_exception"] = _refuse
        del self.filters["random"]
        del self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's checks take half of a template's time, and the commonest uses need none."""
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise _Refusal(message)


def _date(value: object) -> Any:
    """What stands for `strftime_now`, which in transformers formats the present moment."""
    try:
        moment = datetime.datetime.fromisoformat(str(value))
    except ValueError:
        raise FeedlineError(
            f"--chat-option {DATE_VARIABLE} must be a date, such as {DEFAULT_DATE}."
        ) from None
    return lambda format: moment.strftime(format)


def _check_source(text: str) -> None:
    if len(text) > MAX_TEMPLATE_BYTES:
        raise ValueError(f"it is longer than {MAX_TEMPLATE_BYTES:,} bytes")
    if _SURROGATE_ESCAPE.search(text):
        raise ValueError("it spells a surrogate, which is half of a character")


def _writing(text: str) -> nodes.Output:
    return nodes.Output([nodes.TemplateData(text)])


def _marker_for(item: object) -> str:
    return _OPEN if type(item) is dict and item.get("role") == "assistant" else _CLOSE


def _check_generation_tags(tree: nodes.Template) -> bool:
    """Whether it has any. transformers misplaces those whose text is not written at once."""
    for outer in tree.find_all((nodes.Scope, *_CAPTURING)):
        if inner := outer.find(nodes.Scope):
            raise jinja2.TemplateSyntaxError(
                "{% generation %} must not stand within a macro, a set block or another such tag",
                inner.lineno,
            )
    return tree.find(nodes.Scope) is not None


def _mark_loops(tree: nodes.Template) -> None:
    """Make each outermost loop write a marker at the start of every pass, and one at its end."""
    for body in list(_outer_bodies(tree.body)):
        for place, loop in reversed(list(enumerate(body))):
            if isinstance(loop, nodes.For) and isinstance(loop.target, nodes.Name):
                item = nodes.Name(loop.target.name, "load")
                marker = nodes.Filter(item, _MARKER_FILTER, [], [], None, None)
                loop.body.insert(0, nodes.Output([marker]).set_lineno(loop.lineno))
                body.insert(place + 1, _writing(_CLOSE).set_lineno(loop.lineno))


def _outer_bodies(body: list[nodes.Node]) -> Iterator[list[nodes.Node]]:
    """The lists of statements that are outside of all loops and macros."""
    yield body
    for node in body:
        if isinstance(node, nodes.If):
            for branch in (node.body, *(other.body for other in node.elif_), node.else_):
                yield from _outer_bodies(branch)

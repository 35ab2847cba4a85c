"""A block's conversations to documents with a loss mask."""

import re
from typing import Any

import numpy as np

from feedline.arrays import Ragged, offsets_of
from feedline.corpus.chats import Conversation
from feedline.corpus.records import BadRecord
from feedline.corpus.texts import Texts
from feedline.errors import FeedlineError, InputError, printable, warn
from feedline.tokenizing.added_tokens import AddedToken
from feedline.tokenizing.chat import probing
from feedline.tokenizing.chat.finding import DEFAULT, TOOL_USE, TemplateSource, token_variables
from feedline.tokenizing.chat.limits import within_limits
from feedline.tokenizing.chat.pieces import MaskedIds, PieceEncoder
from feedline.tokenizing.chat.renderer import ESCAPE, Renderer
from feedline.tokenizing.chat.template import DATE_VARIABLE, DEFAULT_DATE, ChatTemplate, Rendered
from feedline.tokenizing.control_tokens import any_of, check_can_match
from feedline.tokenizing.encoder import Encoded, Encoder
from feedline.tokenizing.engines.interface import batches_of
from feedline.tokenizing.reference import Reference

_PROBE_VARIABLES: dict[str, dict[str, Any]] = {DEFAULT: {}, TOOL_USE: {"tools": [probing.TOOL]}}
_BATCH_CHARACTERS = 1 << 20
_SAMPLE_CHARACTERS = 3000  # of a block, or its first conversation if that is longer
_LONGEST_SAMPLE_CHARACTERS = 20_000
_MEMORY_PER_INPUT_BYTE = 32
_NOTHING = Rendered("", [])


class ChatEncoder:
    """Made once for a job, and used by each of its workers."""

    def __init__(
        self,
        reference: Reference,
        sources: dict[str, TemplateSource],
        options: dict[str, Any],
        engine: str = "auto",
    ) -> None:
        """`reference` matches special tokens, and `options` are variables for the template."""
        check_can_match(reference, "--chat")
        self._reference = reference
        self._options = options
        self._name = sources[DEFAULT].name
        variables = token_variables(reference) | options
        visible = [token.content for token in reference.matched_tokens if token.content.strip()]
        added = re.compile(any_of(visible))
        with within_limits(self._name):
            self._templates = {kind: ChatTemplate(sources[kind], variables) for kind in sources}
            control_tokens = self._control_tokens(added)
            self._renderers = {
                kind: Renderer(
                    template,
                    _PROBE_VARIABLES[kind],
                    control_tokens=[token.content for token in control_tokens],
                    added=added,
                    eos=str(variables.get("eos_token", "")),
                )
                for kind, template in self._templates.items()
            }
            self._check_template(added)
        self._warn_of_unknown_tokens(variables)
        self._pieces = PieceEncoder(reference, control_tokens, engine)
        self._description = Encoder(self._pieces.engine, eod_id=None).describe(with_template=False)

    def describe(self) -> list[str]:
        """Lines that tell the user what will be written."""
        template = self._templates[DEFAULT]
        loss = "the assistant's turns"
        if template.has_generation_tags:
            loss = "what its {% generation %} tags enclose"
        lines = [*self._description, f"Chat template: that of {self._name}. Loss: on {loss}."]
        if DATE_VARIABLE in template.variable_names and DATE_VARIABLE not in self._options:
            lines.append(
                f"The template asks for today's date, and is told {DEFAULT_DATE}. Choose another "
                f"with --chat-option {DATE_VARIABLE}=YYYY-MM-DD."
            )
        return lines

    def encode(self, records: Texts) -> Encoded:
        """The records hold conversations. Those that cannot be rendered join the bad ones."""
        numbers = np.flatnonzero(records.counts).tolist()
        renderings = self._render(records, numbers)
        ids, loss, unclear = self._encode_in_batches(renderings)
        for row in unclear:
            records.bad[numbers[row]] = "the assistant's text begins or ends within a character."
        self._check_sample(renderings, ids)

        starts = offsets_of(ids.lengths)
        is_learnt = loss.copy()
        is_learnt[starts[:-1][ids.lengths > 0]] = False  # nothing comes before a first token
        is_kept = np.zeros(len(numbers), bool)
        is_kept[ids.lengths > 0] = np.logical_or.reduceat(is_learnt, starts[:-1][ids.lengths > 0])
        is_kept[unclear] = False
        if not is_kept.all():
            chosen = np.repeat(is_kept, ids.lengths)
            ids = Ragged(ids.ids[chosen], ids.lengths[is_kept])
            loss = loss[chosen]
        counts = records.counts.copy()
        counts[numbers] = is_kept
        left_out = [numbers[row] for row in np.flatnonzero(~is_kept).tolist()]
        escaped = [numbers[row] for row, (text, _) in enumerate(renderings) if ESCAPE in text]
        return Encoded(
            ids,
            counts,
            loss,
            dropped={"no_loss": [number for number in left_out if number not in records.bad]},
            noted={"control": [number for number in escaped if counts[number]]},
        )

    def _control_tokens(self, added: re.Pattern[str]) -> list[AddedToken]:
        """Other added tokens, such as `<think>`, are a message's to use, and are found in it."""
        names = {token.content for token in self._reference.special_tokens}
        for kind, template in self._templates.items():
            names |= probing.turn_tokens(template, _PROBE_VARIABLES[kind], added)
        return [token for token in self._reference.matched_tokens if token.content in names]

    def _check_template(self, added: re.Pattern[str]) -> None:
        try:
            self._renderers[DEFAULT].check()
        except BadRecord as error:
            raise FeedlineError(
                f"The chat template of {self._name} cannot be used. For a question and an answer, "
                f"{error}"
            ) from None
        templates = self._templates.values()
        for option in self._options:
            if not any(option in template.variable_names for template in templates):
                warn(f"--chat-option {option} has no effect: the template has no such variable.")
        template = self._templates[DEFAULT]
        try:
            text = template.render(probing.probes(template, {})[0], {}).text
        except BadRecord:
            return  # its tags say where the loss is, and it may take the records as they are
        if unknown := probing.LOOKS_LIKE_TOKEN.search(added.sub("", text)):
            warn(
                f"The chat template writes {unknown[0]}, which is no token of "
                f"{self._reference.name}, and so becomes several. Is it another model's template?"
            )

    def _warn_of_unknown_tokens(self, variables: dict[str, Any]) -> None:
        """Jinja writes nothing for them. A configuration that says null means just that."""
        stated = variables.keys() | self._reference.files.declarations.keys()
        for name in ("bos_token", "eos_token"):
            if name in self._templates[DEFAULT].variable_names and name not in stated:
                warn(
                    f"The chat template uses {name}, which {self._reference.name} does not name, "
                    "so it is left out. Name the folder with the model's tokenizer_config.json, "
                    f"or give --chat-option {name}=TOKEN."
                )

    def _render(self, records: Texts, numbers: list[int]) -> list[Rendered]:
        """A conversation that is bad, or has no span with loss, gets an empty text."""
        default = self._renderers[DEFAULT]
        with_tools = self._renderers.get(TOOL_USE, default)
        renderings = []
        conversations: list[Conversation] = records.texts
        input_bytes = sum(conversation.record_bytes for conversation in conversations)
        with within_limits(self._name, _MEMORY_PER_INPUT_BYTE * input_bytes) as progress:
            for number, conversation in zip(numbers, conversations, strict=True):
                progress.conversations += 1
                renderer = default if conversation.tools is None else with_tools
                try:
                    rendered = renderer.render(conversation)
                except BadRecord as error:
                    records.bad[number] = str(error)
                    rendered = _NOTHING
                renderings.append(rendered if rendered.spans else _NOTHING)
        return renderings

    def _encode_in_batches(self, renderings: list[Rendered]) -> MaskedIds:
        batches = []
        unclear = []
        done = 0
        for texts in batches_of([text for text, _ in renderings], _BATCH_CHARACTERS):
            batch = self._pieces.encode(renderings[done : done + len(texts)])
            batches.append(batch)
            unclear += [done + row for row in batch.unclear]
            done += len(texts)
        loss = np.concatenate([np.zeros(0, bool), *(batch.loss for batch in batches)])
        return MaskedIds(Ragged.joined([batch.ids for batch in batches]), loss, unclear)

    def _check_sample(self, renderings: list[Rendered], ids: Ragged) -> None:
        """Compare some conversations with what the reference makes of their whole text."""
        budget = _SAMPLE_CHARACTERS
        for row, (text, _) in enumerate(renderings):
            if not text or len(text) > _LONGEST_SAMPLE_CHARACTERS or ESCAPE in text:
                continue
            if [ids.row(row)] != self._reference.encode([text]):
                raise InputError(
                    f"The engine {self._pieces.engine.name} gave other ids than the reference for "
                    f'the conversation that ends "{printable(text[-80:])}". Nothing was '
                    "published. Run again with --engine reference, and please report this."
                )
            budget -= len(text)
            if budget <= 0:
                return

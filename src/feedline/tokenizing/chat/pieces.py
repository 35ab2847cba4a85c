"""Rendered conversations to ids and a loss mask, on any engine.

A tokenizer first cuts a text at its control tokens, and then encodes each piece between them on its
own. We make those cuts ourselves, and give the pieces to an engine that finds no control tokens. So
the fast engines apply, and an escaped spelling stays text.

As in transformers, a token has loss if any of its characters lies in a span. Engines give no
offsets. But most edges of spans lie at a cut, and any other is found by encoding the head of its
piece: the part that comes before the edge.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged, gather, offsets_of
from feedline.errors import InputError
from feedline.tokenizing.added_tokens import AddedToken
from feedline.tokenizing.chat.renderer import ESCAPE
from feedline.tokenizing.chat.template import Rendered
from feedline.tokenizing.control_tokens import any_of
from feedline.tokenizing.engines import Engine, choose_engine
from feedline.tokenizing.reference import Reference

_SPACE = r"[^\S\x1c-\x1f]"  # Unicode's white space, to which Python adds four separators
_NO_TOKEN = -1


class MaskedIds(NamedTuple):
    ids: Ragged  # a row for each text
    loss: NDArray[np.bool_]  # for each id
    unclear: list[int]  # the texts in which an edge could not be placed among the tokens


class PieceEncoder:
    def __init__(self, reference: Reference, control_tokens: list[AddedToken], engine: str) -> None:
        self._reference = reference
        self._engine_choice = engine
        self._contents = [token.content for token in control_tokens]
        self._ids = {token.content: token.id for token in control_tokens} | {"": _NO_TOKEN}
        self._unusual = {t.content for t in control_tokens if not reference.matches_as_spelled(t)}
        self._cut = _pattern_of(control_tokens).split
        self.engine = choose_engine(reference.for_pieces(self._contents, at_start=False), engine)

    def encode(self, renderings: Sequence[Rendered]) -> MaskedIds:
        parts: list[str] = []  # pieces and control tokens in turn; each text ends with a token ""
        part_counts = []
        edges: list[int] = []  # starts and ends of spans in turn, counted across all the texts
        characters = 0
        for text, spans in renderings:
            of_text = self._cut(text)
            parts += of_text
            parts.append("")
            part_counts.append(len(of_text) + 1)
            for start, end in spans:
                edges += (characters + start, characters + end)
            characters += len(text)
        first_parts = offsets_of(np.array(part_counts, np.int64))
        is_first = np.zeros(len(parts), bool)
        is_first[first_parts[:-1]] = True

        pieces = self._encode_pieces(parts[::2], is_first[::2])
        tokens = self._token_ids(parts[1::2])
        has_token = tokens != _NO_TOKEN
        ids = np.insert(pieces.ids, offsets_of(pieces.lengths)[1:][has_token], tokens[has_token])
        by_part = Ragged(ids, np.column_stack([pieces.lengths, has_token]).ravel())

        places, unclear_parts = self._place_edges(parts, is_first, by_part, edges)
        bounds = np.maximum.accumulate(np.concatenate([[0], places, [len(ids)]]))
        loss = np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))
        unclear = first_parts.searchsorted(unclear_parts, "right") - 1
        return MaskedIds(by_part.regrouped(part_counts), loss, unclear.tolist())

    @cached_property
    def _engine_at_start(self) -> Engine:
        return choose_engine(self._reference.for_pieces(self._contents, True), self._engine_choice)

    def _encode_pieces(self, pieces: list[str], is_first: NDArray[np.bool_]) -> Ragged:
        pieces = [piece.replace(ESCAPE, "") for piece in pieces]
        rows = []
        if self._reference.marks_only_the_start:
            rows = [row for row in np.flatnonzero(is_first).tolist() if pieces[row]]
        if not rows:
            return self.engine.encode(pieces)
        at_start = self._engine_at_start.encode([pieces[row] for row in rows])
        for row in rows:
            pieces[row] = ""
        return self.engine.encode(pieces).extended(np.array(rows), at_start)

    def _token_ids(self, spellings: list[str]) -> NDArray[np.int32]:
        """A spelling includes the white space that its token swallows."""
        ids = {}
        for spelling in set(spellings):
            content = spelling if spelling in self._ids else spelling.strip()
            if content in self._unusual:
                raise InputError(
                    f"The tokenizer {self._reference.name} finds the control token {content} only "
                    "in some places, so a turn could lose it. In tokenizer.json, set its "
                    "normalized, single_word, lstrip and rstrip to false."
                )
            ids[spelling] = self._ids[content]
        return np.fromiter(map(ids.__getitem__, spellings), np.int32, len(spellings))

    def _place_edges(
        self, parts: list[str], is_first: NDArray[np.bool_], by_part: Ragged, edge_list: list[int]
    ) -> tuple[NDArray[np.int64], list[int]]:
        """How many ids come before each edge, and the parts in which that is unclear.

        A token that straddles an edge counts as inside the span.
        """
        edges = np.array(edge_list, np.int64)
        is_end = np.arange(len(edges)) % 2 == 1
        part_starts = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
        part = part_starts.searchsorted(edges, "right") - 1
        depth = edges - part_starts[part]  # in characters, into that part
        places = offsets_of(by_part.lengths)[part]
        places += (depth > 0) & (part % 2 == 1) & is_end

        inner = np.flatnonzero((depth > 0) & (part % 2 == 0))
        inner_parts = part[inner]
        cuts = zip(inner_parts.tolist(), depth[inner].tolist(), strict=True)
        heads = self._encode_pieces([parts[n][:stop] for n, stop in cuts], is_first[inner_parts])
        starts = places[inner]
        places[inner] += heads.lengths

        # Nearly always, a piece's ids begin with those of its head.
        piece_lengths = by_part.lengths[inner_parts]
        padded = np.concatenate([by_part.ids, np.full(heads.lengths.max(initial=0), _NO_TOKEN)])
        differing = heads.rows_where(gather(padded, starts, heads.lengths) != heads.ids)
        head_starts = offsets_of(heads.lengths)
        unclear = []
        for row in {*differing, *np.flatnonzero(heads.lengths > piece_lengths).tolist()}:
            head = heads.ids[head_starts[row] : head_starts[row + 1]].tolist()
            piece = by_part.ids[starts[row] : starts[row] + piece_lengths[row]].tolist()
            count = self._count_before_edge(head, piece, bool(is_end[inner[row]]))
            places[inner[row]] = starts[row] + (count or 0)
            if count is None:
                unclear.append(int(inner_parts[row]))
        return places, unclear

    def _count_before_edge(self, head: list[int], piece: list[int], is_end: bool) -> int | None:
        """Where tokens merge across the edge, their names show how far the head reaches."""
        name_of = self._reference.token
        count = 0
        while count < min(len(head), len(piece)) and head[count] == piece[count]:
            count += 1
        rest = "".join(map(name_of, head[count:]))
        while rest and count < len(piece):
            name = name_of(piece[count])
            if not rest.startswith(name):
                return count + is_end if name.startswith(rest) else None
            rest = rest.removeprefix(name)
            count += 1
        return None if rest else count


def _pattern_of(tokens: list[AddedToken]) -> re.Pattern[str]:
    """It has one group, which is a token with the white space that it swallows."""
    choices = []
    for lstrip in (True, False):
        for rstrip in (True, False):
            alike = [t.content for t in tokens if (t.lstrip, t.rstrip) == (lstrip, rstrip)]
            if alike:
                before = f"(?:(?<!{_SPACE}){_SPACE}++)?" if lstrip else ""
                choices.append(before + any_of(alike) + (f"{_SPACE}*" if rstrip else ""))
    return re.compile(f"({'|'.join(choices) or '(?!)'})")

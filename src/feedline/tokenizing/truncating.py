"""The first ids of texts, and how many each has, in memory that does not grow with a text."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from feedline.tokenizing.engines import find_fast_engine
from feedline.tokenizing.engines.cuts import Cuts
from feedline.tokenizing.engines.interface import UnsupportedError
from feedline.tokenizing.reference import Reference

_FRAGMENT_CHARACTERS = 20_000  # the reference needs about 100 bytes for each


class Truncated(NamedTuple):
    first_ids: list[int]
    full_length: int


class TruncatingEncoder:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def encode(self, texts: Sequence[str], max_ids: int) -> list[Truncated]:
        """At most `max_ids` ids of each text, without the template."""
        short_texts = [text if len(text) <= _FRAGMENT_CHARACTERS else "" for text in texts]
        results = [
            Truncated(ids[:max_ids], len(ids)) for ids in self._reference.encode(short_texts)
        ]
        for number, text in enumerate(texts):
            if len(text) > _FRAGMENT_CHARACTERS:
                results[number] = self._encode_long(text, max_ids)
        return results

    def _encode_long(self, text: str, max_ids: int) -> Truncated:
        fragments = self._cuts.split(text, _FRAGMENT_CHARACTERS) if self._cuts else [text]
        first_ids: list[int] = []
        full_length = 0
        for fragment in fragments:
            ids = self._reference.encode_flat([fragment]).ids
            first_ids += ids[: max_ids - len(first_ids)].tolist()
            full_length += len(ids)
        return Truncated(first_ids, full_length)

    @cached_property
    def _cuts(self) -> Cuts | None:
        try:
            return find_fast_engine(self._reference).cuts
        except UnsupportedError:
            return None

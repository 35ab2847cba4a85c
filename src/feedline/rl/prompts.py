"""The rows of each source, checked and measured before training starts.

A source's samples are its kept rows, in the order of its files. They stay in memory, pickled, and
each use unpickles a fresh copy, which a reward function may then change without harm.
"""

import hashlib
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from feedline.corpus.finding import find_source_files
from feedline.corpus.rows import read_rows
from feedline.errors import FeedlineError
from feedline.recipe.reading import Recipe
from feedline.recipe.rl import RlSource
from feedline.rl.model import PromptFormat
from feedline.rl.origins import Origins
from feedline.rl.rows import BadRow, Row, check_row, row_prompt

_ROWS_AT_ONCE = 512


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """A row, and where it stands."""

    file: str
    line: int
    pickled_row: bytes = field(repr=False)

    def row(self) -> Row:
        row: Row = pickle.loads(self.pickled_row)
        return row


class _CheckedRecord(NamedTuple):
    record: Record
    canonical_bytes: bytes
    prompt_text: str


class Prompts:
    """A source for `Mixer`, whose items are rows for TRL."""

    def __init__(self, files: list[str], source: RlSource, prompt_format: PromptFormat) -> None:
        self._source = source
        self._format = prompt_format
        self._kept: list[Record] = []
        self.too_long: list[Record] = []
        fingerprint = hashlib.blake2b(digest_size=16)
        all_checked = (checked for file in files for checked in self._read_and_check(file))
        while batch := list(itertools.islice(all_checked, _ROWS_AT_ONCE)):
            fitting = prompt_format.fit([checked.prompt_text for checked in batch])
            for checked, fits in zip(batch, fitting, strict=True):
                if fits:
                    self._kept.append(checked.record)
                    fingerprint.update(checked.canonical_bytes)
                else:
                    self.too_long.append(checked.record)
        places = ((record.file, record.line) for record in self._kept)
        self.origins = Origins.of(fingerprint.hexdigest(), places)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self._kept[index]
        prompt = self._format.prompt(row_prompt(record.row(), self._source))
        return {"prompt": prompt, "record": record}

    def _read_and_check(self, file: str) -> Iterator[_CheckedRecord]:
        for line, row in read_rows(file):
            try:
                text = self._format.text(check_row(row, self._source))
            except BadRow as error:
                raise FeedlineError(f"{file}, line {line:,}: {error}") from None
            yield _CheckedRecord(Record(file, line, pickle.dumps(row)), _canonical(row), text)


def read_prompts(
    recipe: Recipe, name: str, source: RlSource, paths: str | list[str], prompt_format: PromptFormat
) -> Prompts:
    """`paths` is the `path` or the `valid_path` of the source called `name`."""
    patterns = [paths] if isinstance(paths, str) else paths
    files = [file for pattern in patterns for file in find_source_files(pattern, recipe.folder)]
    prompts = Prompts(files, source, prompt_format)
    if prompts.too_long:
        too_long = describe_too_long(name, prompts, prompt_format)
        if len(prompts) == 0:
            raise FeedlineError(f"{too_long} Raise rl.max_prompt_tokens.")
        if prompt_format.long_prompts == "fail":
            raise FeedlineError(
                f'{too_long} Raise rl.max_prompt_tokens, or set rl.long_prompts = "drop".'
            )
    if len(prompts) == 0:
        raise FeedlineError(f'Source "{name}" has no rows in {", ".join(files)}.')
    return prompts


def describe_too_long(name: str, prompts: Prompts, prompt_format: PromptFormat) -> str:
    count = len(prompts.too_long)
    first = prompts.too_long[0]
    return (
        f'Source "{name}": {count:,} of {count + len(prompts):,} prompts have more than '
        f"{prompt_format.max_tokens:,} tokens, the first at {first.file}, line {first.line:,}."
    )


def _canonical(row: Row) -> bytes:
    """Bytes that do not depend on how the file spells the row. `rows.json` stores their hash."""
    try:
        return msgspec.json.encode(row, enc_hook=str, order="sorted")
    except (UnicodeEncodeError, TypeError):
        return ascii(row).encode()

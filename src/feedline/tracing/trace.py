"""From a step to the lines that it was made from, and back."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from feedline import storage
from feedline.errors import FeedlineError, suggestion
from feedline.loading.sources import Data
from feedline.loading.text_pairs import TextPairs
from feedline.loading.windows import Windows
from feedline.mixing.planner import plan_steps
from feedline.storage.ahead import in_order
from feedline.tokens.meta import NO_INPUT, Meta
from feedline.tokens.search import documents_in
from feedline.tracing.opening import Note, Opened

VERSION = 1

_TEXT_TOKENS = 64
_TEXT_CHARACTERS = 200
_REQUESTS = 32

Json = dict[str, Any]
Origin = tuple[str, int] | None


def trace_step(opened: Opened, step: int, note: Note) -> Json:
    """Each row of the global batch. Its text is None where no tokenizer is known."""
    mix = opened.mix
    plan = plan_steps(mix, mix.require(step), 1, 0, 1)
    if mix.unskipped(step) != step:
        note(f"Step {step:,} is in skip_steps: these rows were passed over.")
    elif 0 < mix.step <= step:
        note(
            f"The saved state ends before step {mix.step:,}. These are the rows that the recipe "
            f"gives from there on; the run may not have reached step {step:,}."
        )
    names = [mix.names[source] for source in plan.source[0].tolist()]
    homes = {name: opened.find_source(name, note) for name in sorted(set(names))}
    readers = {name: _Reader(*home) for name, home in homes.items() if home}
    if any(reader.lacks_text for reader in readers.values()):
        note('To see the text, set tokenizer = "NAME_OR_PATH" in [data].')

    def row(draw: tuple[str, int, int]) -> Json:
        name, epoch, sample = draw
        found = readers[name].look(sample) if name in readers else {"documents": [], "text": None}
        return {"source": name, "epoch": epoch, "sample": sample, **found}

    draws = zip(names, plan.epoch[0].tolist(), plan.sample[0].tolist(), strict=True)
    remote = any(home[0].samples.remote for home in homes.values() if home)
    rows = in_order(row, draws, _REQUESTS) if remote else map(row, draws)
    return {"version": VERSION, "step": step, "rows": list(rows)}


class _Reader:
    """What the samples of one source hold."""

    def __init__(self, data: Data, source: int) -> None:
        self._samples, self._source = data.samples, source
        self._metas: dict[str, Meta | None] = {}
        self._tokenizer = None
        if data.datasets:
            self._metas = {pair.prefix: meta for pair, meta in data.datasets[source]}
            self._tokenizer = data.tokenizer.load() if data.tokenizer.known else None
        self.lacks_text = bool(data.datasets) and self._tokenizer is None

    def look(self, sample: int) -> Json:
        if isinstance(self._samples, Windows):
            return self._window(self._samples, sample)
        file, index = self._samples.record(self._source, sample)
        document = _document(file.path, index, (file.path, file.line(index)))
        return {"documents": [document], "text": file[index][0][:_TEXT_CHARACTERS]}

    def _window(self, windows: Windows, sample: int) -> Json:
        documents: list[Json] = []
        for pair, start, stop in windows.spans(self._source, sample):
            numbers, meta = documents_in(pair, start, stop), self._metas[pair.prefix]
            origins = _origins(meta, numbers) if meta else [None] * len(numbers)
            documents += map(partial(_document, pair.prefix), numbers, origins)
        text = None
        if self._tokenizer:
            tokens = windows.run(self._source, sample, 1)[0, :_TEXT_TOKENS]
            text = self._tokenizer.decode(tokens.tolist())[:_TEXT_CHARACTERS]
        return {"documents": documents, "text": text}


def _origins(meta: Meta, documents: list[int]) -> Sequence[Origin]:
    """One read for documents that lie close together."""
    records = meta.origins(documents[0], documents[-1] + 1).tolist()
    chosen, inputs = (records[n - documents[0]] for n in documents), meta.manifest.inputs
    return [None if number == NO_INPUT else (inputs[number].path, line) for number, line in chosen]


def _document(dataset: str, document: int, origin: Origin) -> Json:
    file, line = origin or (None, None)
    return {"dataset": dataset, "document": document, "file": file, "line": line}


def steps_with(opened: Opened, file: str, line: int, steps: int | None, note: Note) -> list[int]:
    """The steps that served any token of a line: of the first `steps`, or else of the run's."""
    mix = opened.mix
    steps = (mix.step or opened.usual_steps()) if steps is None else steps
    mix.require(0)
    if not mix.reaches(steps - 1):
        steps = mix.timeline.known_steps
    homes = {name: home for name in mix.names if (home := opened.find_source(name, note))}
    file = known_file({path for home in homes.values() for path in _files(*home)}, file)
    samples = {name: _samples_with(*home, file, line) for name, home in homes.items()}
    if not any(samples.values()):
        note(
            "No training sample holds that line: it is blank, was dropped, "
            "lies in another split, or does not exist."
        )
    note(f"Searched steps 0 to {steps - 1:,}.")
    found = (mix.steps_of(name, numbers, steps) for name, numbers in samples.items() if numbers)
    return sorted({step for steps_of_source in found for step in steps_of_source})


def known_file(files: set[str], file: str) -> str:
    """The one of `files` that has this path or, since files move, whose path ends in it."""
    if not files:
        raise FeedlineError("No dataset records its input files. `feedline prepare` makes such.")
    if (whole := storage.absolute(storage.as_path(file))) in files:
        return whole
    matches = sorted(path for path in files if path.endswith("/" + os.path.normpath(file)))
    if len(matches) > 1:
        raise FeedlineError(
            f'Several inputs end in "{file}". Give one of: {", ".join(matches[:9])}'
        )
    if not matches:
        raise FeedlineError(f'No source was made from "{file}". {suggestion(whole, files)}')
    return matches[0]


def _files(data: Data, source: int) -> list[str]:
    if isinstance(data.samples, TextPairs):
        return data.samples.paths(source)
    metas = (meta for _, meta in data.datasets[source] if meta)
    return [entry.path for meta in metas for entry in meta.manifest.inputs]


def _samples_with(data: Data, source: int, file: str, line: int) -> list[int]:
    if isinstance(data.samples, TextPairs):
        return list(data.samples.samples_with(source, file, line))
    found: set[int] = set()
    for pair, meta in data.datasets[source]:
        if meta and any(entry.path == file for entry in meta.manifest.inputs):
            for document in meta.documents_from(file, line):
                found.update(data.samples.samples_with(source, pair, *pair.document_span(document)))
    return sorted(found)

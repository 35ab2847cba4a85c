"""From a step to the lines that it was made from, and back."""

import os
from collections import defaultdict
from typing import Any

import numpy as np

from feedline import storage
from feedline.errors import FeedlineError, suggestion
from feedline.mixing.lengths import LengthSpan
from feedline.mixing.mix import Mix
from feedline.reporting import Reporter
from feedline.tracing.protocol import SampleContent, TracedRun

VERSION = 1

_TEXT_CHARACTERS = 200
_MAX_FILES_LISTED = 9


def trace_step(run: TracedRun, step: int, reporter: Reporter) -> dict[str, Any]:
    """Each row of the step, for all ranks, in the form that `trace --json` prints."""
    draws = _draws(run.mix, run.mix.require(step))
    _remark_on_step(run.mix, step, reporter)
    contents = _contents(run, draws, run.mix.span_at(step), reporter)
    rows = []
    for name, epoch, sample in draws:
        documents, text = contents.get((name, sample), SampleContent([], None))
        rows.append(
            {
                "source": name,
                "epoch": epoch,
                "sample": sample,
                "documents": [document._asdict() for document in documents],
                "text": None if text is None else text[:_TEXT_CHARACTERS],
            }
        )
    return {"version": VERSION, "step": step, "rows": rows}


def _draws(mix: Mix, step: int) -> list[tuple[str, int, int]]:
    """(source, epoch, sample) for each row of the global batch, and then for each refill."""
    _, source, position = mix.all_draws(step)
    epoch, sample = mix.span_at(step).order.samples(source, position)
    names = np.array(mix.names, object)[source]
    return list(zip(names, epoch.tolist(), sample.tolist(), strict=True))


def _remark_on_step(mix: Mix, step: int, reporter: Reporter) -> None:
    if mix.unskipped(step) != step:
        reporter.say(f"Step {step:,} is in skip_steps: these rows were passed over.")
    elif 0 < mix.step <= step:
        reporter.say(
            f"The saved state ends before step {mix.step:,}. These are the rows that the recipe "
            f"gives from there on; the run may not have reached step {step:,}."
        )


def _contents(
    run: TracedRun, draws: list[tuple[str, int, int]], span: LengthSpan, reporter: Reporter
) -> dict[tuple[str, int], SampleContent]:
    """By source and sample. Those of a source that cannot be read are left out."""
    samples_by_source = defaultdict(list)
    for name, _, sample in draws:
        samples_by_source[name].append(sample)
    contents = {}
    for name, samples in sorted(samples_by_source.items()):
        if source := run.source(name, span, reporter):
            for sample, content in zip(samples, source.contents(samples), strict=True):
                contents[name, sample] = content
    if any(content.text is None for content in contents.values()):
        reporter.say('To see the text, set tokenizer = "NAME_OR_PATH" in [data].')
    return contents


def steps_with(
    run: TracedRun, file: str, line: int, steps: int | None, reporter: Reporter
) -> list[int]:
    """The steps that served any part of a line, among the first `steps`.

    By default those are the steps that the run has taken or, before its first, all that it plans.
    """
    mix = run.mix
    mix.require(0)
    steps = mix.steps_within(steps or mix.step or run.planned_steps())
    sources = {
        (name, span): source
        for span in mix.spans
        for name in sorted(span.sizes)
        if (source := run.source(name, span, reporter))
    }
    file = _match_file(file, {path for source in sources.values() for path in source.input_files()})
    samples = {key: source.samples_with(file, line) for key, source in sources.items()}
    if not any(samples.values()):
        reporter.say(
            "No training sample holds that line: it is blank, was dropped, "
            "lies in another split, or does not exist."
        )
    reporter.say(f"Searched steps 0 to {steps - 1:,}.")
    found: set[int] = set()
    for (name, span), numbers in samples.items():
        if numbers:
            found.update(mix.steps_of(name, numbers, steps, span))
    return sorted(found)


def _match_file(file: str, files: set[str]) -> str:
    """The one of `files` that has this path or, since files move, whose path ends in it."""
    if not files:
        raise FeedlineError("No dataset records its input files. `feedline prepare` makes such.")
    absolute = storage.absolute(storage.as_path(file))
    if absolute in files:
        return absolute
    matches = sorted(path for path in files if path.endswith("/" + os.path.normpath(file)))
    if len(matches) > 1:
        choices = ", ".join(matches[:_MAX_FILES_LISTED])
        raise FeedlineError(f'Several inputs end in "{file}". Give one of: {choices}')
    if not matches:
        raise FeedlineError(f'No source was made from "{file}". {suggestion(absolute, files)}')
    return matches[0]

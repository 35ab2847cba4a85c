"""A run that a `Loader` feeds: `feedline train`, or any training loop with a [data] table."""

from collections.abc import Sequence
from functools import partial

import msgspec

from feedline.errors import FeedlineError
from feedline.loading.batches import BatchBuilder
from feedline.loading.objectives.span_corruption import SpanCorruptionObjective, span_corruption
from feedline.loading.opening import OpenSplit, open_split
from feedline.loading.samples.protocol import Decode
from feedline.mixing.lengths import LengthSpan
from feedline.mixing.state import State, check_same_source
from feedline.recipe.data import DataSource
from feedline.recipe.reading import Recipe
from feedline.reporting import Reporter
from feedline.threads import map_all
from feedline.tracing.protocol import SampleContent, TracedSource

_SAMPLES_READ_AT_ONCE = 32


class LoaderRun:
    def __init__(self, recipe: Recipe) -> None:
        self._open(recipe)

    def _open(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.split = open_split(recipe, "train")
        self.mix = BatchBuilder(self.split).new_mix(recipe, run_code=False)
        self.loss_shares = dict(zip(self.split.sources, self.split.loss_shares, strict=False))

    def sample_tokens(self, span: LengthSpan) -> int | None:
        table = self.split.table
        objective = self.split.objective
        if self.split.samples.sample_tokens is None or span.seq_length is None:
            return None
        if isinstance(objective, SpanCorruptionObjective):
            noise = (table.noise_density, table.mean_span_length)
            return span_corruption(objective.vocabulary, span.seq_length, *noise).raw_length
        return span.seq_length

    def load(self, state: State) -> None:
        if recipe := self.split.tokenizer.recipe_for(state):
            self._open(recipe)
        self.mix.load(state)

    def planned_steps(self) -> int:
        """The recipe's steps, else those of the state, else as many as the samples would fill."""
        steps = self._recipe.unchecked("train", "steps")
        if isinstance(steps, int) and steps > 0:
            return steps
        return self.mix.step or self.mix.rules.steps_to_draw(sum(self.split.samples.sizes))

    def source(self, name: str, span: LengthSpan, reporter: Reporter) -> TracedSource | None:
        """One that has left the recipe is sought where it last was."""
        if name in self.split.sources and span.seq_length == self.split.table.seq_length:
            return _LoaderSource(self.split, list(self.split.sources).index(name))
        saved = msgspec.structs.replace(self.mix.sources[name], size=span.sizes[name])
        recipe = self._recipe.overridden([f"data.seq_length={span.seq_length}"])
        try:
            location = msgspec.convert(saved.location, DataSource)
            split = open_split(recipe, "train", {name: location})
            check_same_source(name, saved, split.identities()[name])
        except (FeedlineError, msgspec.ValidationError) as error:
            reporter.say(
                f'"{name}" has left the recipe and cannot be read where it was, so its documents '
                f"are left out. To see them, list it again with weight 0. ({error})"
            )
            return None
        return _LoaderSource(split, 0)


class _LoaderSource:
    def __init__(self, split: OpenSplit, number: int) -> None:
        self._samples = split.samples
        self._tokenizer = split.tokenizer
        self._number = number

    def contents(self, samples: Sequence[int]) -> list[SampleContent]:
        decode = self._tokenizer.load().decode if self._tokenizer.is_known else None
        threads = _SAMPLES_READ_AT_ONCE if self._samples.high_latency else 1
        return map_all(partial(self._content, decode), samples, threads)

    def input_files(self) -> list[str]:
        return self._samples.input_files(self._number)

    def samples_with(self, file: str, line: int) -> list[int]:
        return self._samples.samples_with(self._number, file, line)

    def _content(self, decode: Decode | None, sample: int) -> SampleContent:
        documents = self._samples.documents(self._number, sample)
        return SampleContent(documents, self._samples.preview(self._number, sample, decode))

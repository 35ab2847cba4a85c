"""What `plan` and `trace` need of a run, whichever command it is of."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from feedline.loading.samples.protocol import Document
from feedline.mixing.lengths import LengthSpan
from feedline.mixing.mix import Mix
from feedline.mixing.state import State
from feedline.reporting import Reporter


class SampleContent(NamedTuple):
    documents: list[Document]
    text: str | None  # its start at least; None where it cannot be decoded


class TracedSource(Protocol):
    def contents(self, samples: Sequence[int]) -> list[SampleContent]: ...

    def input_files(self) -> list[str]:
        """The files whose lines the samples were made from."""

    def samples_with(self, file: str, line: int) -> list[int]: ...


class TracedRun(Protocol):
    mix: Mix
    loss_shares: dict[str, float]  # of each source's tokens; empty unless one has marks

    def sample_tokens(self, span: LengthSpan) -> int | None:
        """How many tokens of the data a sample uses up, if that is fixed."""

    def load(self, state: State) -> None:
        """Give the mix a saved past."""

    def planned_steps(self) -> int:
        """How long the run is meant to be."""

    def source(self, name: str, span: LengthSpan, reporter: Reporter) -> TracedSource | None:
        """A source as a span's steps drew it. None, with a remark, if it can no longer be read."""

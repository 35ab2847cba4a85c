"""Which samples make up a batch, before any of them is read."""

from typing import NamedTuple

from feedline.order.permutation import Ints


class StepRows(NamedTuple):
    """One rank's rows of one step. Each array has an entry for each row."""

    step: int
    source: Ints  # places among the sources that are present
    epoch: Ints
    sample: Ints
    real_rows: int  # the rows after these are padding

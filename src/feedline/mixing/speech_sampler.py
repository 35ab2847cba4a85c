"""The sampler of `SpeechManifests`."""

from collections.abc import Mapping
from typing import Any

from feedline.errors import warn
from feedline.mixing.sampler import WeightedSampler


class SpeechSampler(WeightedSampler):
    """Also loads a state that counted the `_skipme` rows, as those of feedline 0.1 do."""

    def __init__(self, *arguments: Any, skipped_rows: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._skipped_rows = skipped_rows

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rows = self._table.rows
        saved_rows = state.get("rows") if isinstance(state, Mapping) else None
        if not self._skipped_rows or saved_rows != rows + self._skipped_rows:
            super().load_state_dict(state)
            return
        super().load_state_dict({**state, "rows": rows})
        warn(
            f"The sampler's state was saved while {self._skipped_rows:,} rows marked _skipme were "
            "still drawn. They are left out now, so the run goes on at the same step with other "
            "rows than it would have had."
        )

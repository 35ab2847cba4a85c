"""The one tokenizer of a recipe's data: named by the recipe, recorded by the datasets, or both."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from feedline.errors import FeedlineError
from feedline.recipe.data import DataTable
from feedline.recipe.reading import Recipe
from feedline.storage.locating import locate
from feedline.tokens.meta import Meta, TokenizerInfo

if TYPE_CHECKING:
    from feedline.tokenizing.reference import Reference


class TokenizerChoice:
    """Refuses datasets that disagree. The tokenizer itself is loaded only when it is needed."""

    def __init__(self, recipe: Recipe, table: DataTable, metas: Sequence[Meta]) -> None:
        self._recipe = recipe
        self._table = table
        self._recorded = [(meta, info) for meta in metas if (info := meta.manifest.tokenizer)]
        self._loaded: Reference | None = None
        if self._recorded:
            self._check_agreement(*self._recorded[0])

    def _check_agreement(self, first: Meta, first_info: TokenizerInfo) -> None:
        for meta, info in self._recorded:
            if info.digest != first_info.digest:
                raise FeedlineError(
                    f"{self._recipe.name}: the sources have different tokenizers: "
                    f"{_described(first, first_info)}, and {_described(meta, info)}. "
                    "Prepare them with the same one."
                )
        if self._table.tokenizer and self.load().digest != first_info.digest:
            raise FeedlineError(
                f'{self._recipe.name}: tokenizer = "{self._table.tokenizer}" is not that of the '
                f"data: {_described(first, first_info)}. Remove the key, or correct it."
            )

    @property
    def is_known(self) -> bool:
        return bool(self._table.tokenizer or self._recorded)

    @property
    def recorded_digest(self) -> str | None:
        return self._recorded[0][1].digest if self._recorded else None

    def load(self) -> "Reference":
        from feedline.tokenizing.reference import load_tokenizer

        if self._loaded is None:
            self._loaded = load_tokenizer(self._location())
        return self._loaded

    def find_eod_id(self) -> int | None:
        """The end token that the recipe or the datasets state."""
        stated = {info.eod_id: meta.prefix for meta, info in self._recorded}
        stated[self._table.eod_id] = "eod_id in [data]"
        stated.pop(None, None)
        if len(stated) > 1:
            found = ", ".join(f"{eod_id} for {place}" for eod_id, place in stated.items())
            raise FeedlineError(f"{self._recipe.name}: the end tokens differ: {found}.")
        return next(iter(stated), None)

    def eod_id(self) -> int:
        """The stated end token, or else that of the tokenizer that the recipe names."""
        eod_id = self.find_eod_id()
        if eod_id is None and self._table.tokenizer:
            eod_id = self.load().eos_id
        if eod_id is None:
            raise FeedlineError(
                f"{self._recipe.name}: eod_mask_loss, reset_position_ids and cu_seqlens need the "
                "end token, which the datasets do not record. Set eod_id or tokenizer in [data]."
            )
        return eod_id

    def _location(self) -> str:
        if name := self._table.tokenizer:
            return locate(name, self._recipe.folder, "The tokenizer").path
        if self._recorded:
            return self._recorded[0][0].tokenizer_path
        raise FeedlineError(
            f'{self._recipe.name}: objective = "{self._table.objective}" needs the tokenizer, '
            'which the datasets do not record. Set tokenizer = "NAME_OR_PATH" in [data].'
        )


def _described(meta: Meta, tokenizer: TokenizerInfo) -> str:
    return f'{meta.prefix} has "{tokenizer.name}" ({tokenizer.digest[:8]})'

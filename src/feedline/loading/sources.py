"""Opening what a recipe's [data] table names. Only headers and a few probes are read.

The objectives that need a tokenizer are imported on demand, so that a causal loader starts quickly.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline import storage
from feedline.errors import FeedlineError
from feedline.loading.objectives import Causal, Corrupted, Objective, Seq2seq
from feedline.loading.text_pairs import Records, TextPairs
from feedline.loading.threads import map_at_once
from feedline.loading.tokenizer_choice import TokenizerChoice
from feedline.loading.windows import Part, Windows
from feedline.mixing.state import Source
from feedline.recipe.data import SPLITS, DataSource, DataTable, SplitName
from feedline.recipe.reading import Recipe
from feedline.tokens.files import DatasetFiles, find_prefixes, open_dataset_files
from feedline.tokens.meta import Meta, open_meta

_OPENING_THREADS = 128

Bounds = tuple[float, float]  # a split, as fractions of a dataset


class NoSamplesError(FeedlineError):
    """The split that was asked for is empty."""


@dataclass(frozen=True)
class Data:
    """One split of all sources, which are numbered in the order of their names."""

    table: DataTable
    sources: dict[str, DataSource]
    samples: Windows | TextPairs
    objective: Objective
    fingerprints: list[str]
    tokenizer: TokenizerChoice
    datasets: list[list[tuple[DatasetFiles, Meta | None]]]  # empty for text pairs

    @property
    def sample_tokens(self) -> int | None:
        """How many tokens of the data a sample uses up, where that is fixed."""
        return self.samples.stride if isinstance(self.samples, Windows) else None

    def identities(self) -> dict[str, Source]:
        keys = ["path"] + ["input_key", "target_key", "input_prefix"] * (not self.datasets)
        digest = self.tokenizer.recorded_digest
        return {
            name: Source(size, fingerprint, digest, {key: getattr(source, key) for key in keys})
            for (name, source), size, fingerprint in zip(
                self.sources.items(), self.samples.sizes, self.fingerprints, strict=True
            )
        }

    def settings(self) -> dict[str, Any]:
        """Whatever decides which tokens a sample holds, or where it stands."""
        table = self.table
        keys = ["seed", "seq_length", "objective", "shuffle"]
        keys += ["block_size", "lanes"] * (table.shuffle == "block")
        keys += ["noise_density", "mean_span_length"] * (table.objective == "span_corruption")
        keys += ["target_length"] * (table.objective == "seq2seq")
        settings = {"kind": "Loader"} | {key: getattr(table, key) for key in keys}
        if not isinstance(self.objective, Causal):
            settings["tokenizer"] = self.objective.vocabulary.tokenizer.digest
        return settings | {"split": table.split_bounds()[1:3]}


def open_data(
    recipe: Recipe, split: SplitName, sources: Mapping[str, DataSource] | None = None
) -> Data:
    """`sources`, sorted by name, take the place of the recipe's own."""
    if split not in SPLITS:
        raise FeedlineError(f'split is {split!r}. Use "train", "valid" or "test".')
    table = recipe.table("data", DataTable)
    sources = dict(sources or table.named_sources())
    patterns = [_patterns(recipe, table, source, split) for source in sources.values()]
    opener = _open_texts if table.objective == "seq2seq" else _open_tokens
    data = opener(recipe, table, sources, patterns)
    _check_not_empty(recipe, data, split)
    return data


def _patterns(
    recipe: Recipe, table: DataTable, source: DataSource, split: SplitName
) -> list[tuple[str, Bounds]]:
    paths = None if split == "train" else getattr(source, f"{split}_path")
    low, high = 0.0, 1.0
    if paths is None:
        paths, number = source.path, SPLITS.index(split)
        low, high = table.split_bounds()[number : number + 2]
    paths = [paths] if isinstance(paths, str) else paths
    return [(recipe.resolve(storage.as_path(path)), (low, high)) for path in paths if low < high]


def _open_tokens(
    recipe: Recipe,
    table: DataTable,
    sources: dict[str, DataSource],
    patterns: list[list[tuple[str, Bounds]]],
) -> Data:
    wanted = list(dict.fromkeys(entry for entries in patterns for entry in entries))
    threads = _threads(pattern for pattern, _ in wanted)
    found = map_at_once(find_prefixes, [pattern for pattern, _ in wanted], threads)
    matches = {
        entry: [(prefix, entry[1]) for prefix in prefixes]
        for entry, prefixes in zip(wanted, found, strict=True)
    }
    jobs = list(dict.fromkeys(job for group in matches.values() for job in group))
    opened = dict(zip(jobs, map_at_once(_open_part, jobs, threads), strict=True))
    groups = [[opened[job] for entry in entries for job in matches[entry]] for entries in patterns]
    tokenizer = TokenizerChoice(recipe, table, [meta for _, meta in opened.values() if meta])
    objective: Objective
    if table.objective == "causal" or not jobs:
        flags = table.eod_mask_loss, table.reset_position_ids, table.cu_seqlens
        objective = Causal(tokenizer.eod_id() if any(flags) and jobs else None, *flags)
        length, stride = table.seq_length + 1, table.seq_length
    else:
        objective = _corrupted(table, tokenizer, list(sources))
        length = stride = objective.corruption.raw_length
    windows = Windows([[part for part, _ in group] for group in groups], length, stride)
    fingerprints = [_joined(part.pair.fingerprint for part, _ in group) for group in groups]
    datasets = [[(part.pair, meta) for part, meta in group] for group in groups]
    return Data(table, sources, windows, objective, fingerprints, tokenizer, datasets)


def _corrupted(table: DataTable, tokenizer: TokenizerChoice, names: list[str]) -> Corrupted:
    from feedline.loading.span_corruption import span_corruption
    from feedline.loading.vocabulary import plain_vocabulary

    vocabulary = plain_vocabulary(tokenizer.load(), tokenizer.find_eod_id())
    noise = table.noise_density, table.mean_span_length
    return Corrupted(span_corruption(vocabulary, table.seq_length, *noise), table.seed, names)


def _open_part(job: tuple[str, Bounds]) -> tuple[Part, Meta | None]:
    pair = open_dataset_files(job[0])
    start, stop = (pair.token_offset(round(bound * pair.sequences)) for bound in job[1])
    pair.fingerprint  # noqa: B018 (its probes are read here, on this thread)
    return Part(pair, start, stop), open_meta(pair)


def _open_texts(
    recipe: Recipe,
    table: DataTable,
    sources: dict[str, DataSource],
    patterns: list[list[tuple[str, Bounds]]],
) -> Data:
    from feedline.loading.vocabulary import plain_vocabulary

    cache_dir = recipe.resolve(table.cache_dir) if table.cache_dir else None
    groups = []
    for source, entries in zip(sources.values(), patterns, strict=True):
        jobs = [(path, bounds) for pattern, bounds in entries for path in _files(pattern)]
        threads = min(8, _threads(path for path, _ in jobs))
        groups.append(map_at_once(partial(_open_records, source, cache_dir), jobs, threads))
    tokenizer = TokenizerChoice(recipe, table, [])
    vocabulary = plain_vocabulary(tokenizer.load(), table.eod_id)
    objective = Seq2seq(vocabulary, table.seq_length, table.target_length or 0)
    fingerprints = [_joined(records.file.fingerprint for records in group) for group in groups]
    return Data(table, sources, TextPairs(groups), objective, fingerprints, tokenizer, [])


def _open_records(source: DataSource, cache_dir: str | None, job: tuple[str, Bounds]) -> Records:
    from feedline.loading.seq2seq import PairFile

    file = PairFile(job[0], source.input_key, source.target_key, source.input_prefix, cache_dir)
    return Records(file, range(*(round(bound * len(file)) for bound in job[1])))


def _files(pattern: str) -> list[str]:
    if not storage.is_pattern(pattern) or storage.exists(pattern):
        return [pattern]
    if paths := storage.glob(pattern):
        return paths
    raise FeedlineError(f"{pattern} matches no file.")


def _threads(paths: Iterable[str]) -> int:
    return _OPENING_THREADS if any(map(storage.is_remote, paths)) else 1


def _joined(fingerprints: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(fingerprints).encode(), digest_size=16).hexdigest()


def _check_not_empty(recipe: Recipe, data: Data, split: SplitName) -> None:
    samples = data.samples
    if split != "train":
        if not any(samples.sizes):
            raise NoSamplesError(
                f"{recipe.name}: no source has a whole sample in the {split} split. Give it a "
                f'share, like split = "980,10,10" in [data], or give a source a {split}_path.'
            )
        return
    for number, name in enumerate(data.sources):
        if not samples.sizes[number]:
            found = (
                f"{samples.tokens[number]:,} tokens to train on, and a sample needs "
                f"{samples.length:,}. Lower seq_length"
                if isinstance(samples, Windows)
                else "no records to train on. Add some"
            )
            raise NoSamplesError(f'{recipe.name}: source "{name}" has {found}, or leave it out.')

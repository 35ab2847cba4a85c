import collections
import itertools
import random
import re

import numpy as np
import pytest
from support.training import write_project, write_tokenizer

import feedline
from feedline import FeedlineError
from feedline.loading.objectives.span_corruption import span_corruption
from feedline.loading.objectives.vocabulary import plain_vocabulary
from feedline.order.hashing import subkeys
from feedline.runs.files import open_recipe
from feedline.tokenizing.reference import load_tokenizer


def vocabulary_in(folder, sentinels=0):
    return plain_vocabulary(load_tokenizer(str(write_tokenizer(folder, sentinels))))


def rebuilt(inputs, labels, sentinels):
    """The window, from putting each of the target's spans in its sentinel's place."""
    assert inputs[-1] == labels[-1] == 1
    spans = {}
    for token in labels[:-1]:
        if token in sentinels:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [t for t in inputs if t in sentinels] == list(sentinels[: len(spans)])
    assert all(spans.values())
    assert not any(a in spans and b in spans for a, b in itertools.pairwise(inputs))
    return [each for token in inputs[:-1] for each in spans.get(token, [token])]


def test_input_and_target_rebuild_the_window_at_any_setting(tmp_path):
    vocabulary, chance = vocabulary_in(tmp_path), random.Random(0)
    for seq_length in [*range(3, 60), 511, 512, 2048]:
        density, span = chance.choice([0.01, 0.15, 0.3, 0.4]), chance.choice([1, 2.5, 3, 64])
        noise = span_corruption(vocabulary, seq_length, density, span)
        windows = np.random.default_rng(0).integers(0, 43, (4, noise.raw_length), np.uint16)
        batch = noise.corrupt(windows, subkeys(seq_length, np.arange(4)))
        assert batch["encoder_tokens"].shape == (4, seq_length)
        assert batch["labels"].shape == (4, noise.target_length)
        assert batch["decoder_tokens"].tolist() == [[0, *row[:-1]] for row in batch["labels"]]
        rows = zip(batch["encoder_tokens"].tolist(), batch["labels"].tolist(), strict=True)
        assert [rebuilt(*row, noise.vocabulary.sentinels) for row in rows] == windows.tolist()


def test_the_lengths_at_512_are_those_of_t5(tmp_path):
    noise = span_corruption(vocabulary_in(tmp_path), 512)
    assert (noise.raw_length, noise.target_length) == (568, 114)


def test_every_way_to_place_the_spans_is_equally_likely(tmp_path):
    noise = span_corruption(vocabulary_in(tmp_path), 9, 0.4, 2)
    assert (noise.raw_length, noise.noise_tokens, noise.spans) == (10, 4, 2)
    batch = noise.corrupt(np.tile(np.arange(10), (15_000, 1)), subkeys(0, np.arange(15_000)))
    counts = collections.Counter(map(tuple, batch["labels"].tolist()))
    assert len(counts) == 5 * 3  # a cut among 6 kept tokens, and one among 4 dropped
    assert all(abs(count - 1000) < 120 for count in counts.values())


def test_a_tokenizers_own_sentinels_are_used_and_missing_ones_appended(tmp_path):
    own = span_corruption(vocabulary_in(tmp_path, sentinels=3), 16).vocabulary
    assert (own.sentinels, own.size, own.appended) == ((45, 44, 43), 46, ())
    new = span_corruption(vocabulary_in(tmp_path), 16).vocabulary
    assert (new.sentinels[:2], new.size, new.appended[1]) == ((43, 44), 143, "<extra_id_1>")


def test_too_few_sentinels_are_refused_with_the_longest_length_that_works(tmp_path):
    vocabulary = vocabulary_in(tmp_path, sentinels=100)
    with pytest.raises(FeedlineError, match="longest usable") as refusal:
        span_corruption(vocabulary, 2048)
    longest = int(re.search(r"usable seq_length is (\d+)", str(refusal.value))[1])
    assert span_corruption(vocabulary, longest).spans == 100
    with pytest.raises(FeedlineError, match="needs 101 sentinels"):
        span_corruption(vocabulary, longest + 1)


@pytest.mark.parametrize(
    "settings", [(2, 0.15, 3), (16, 0, 3), (16, 0.6, 3), (16, float("nan"), 3), (16, 0.15, 0.5)]
)
def test_impossible_noise_is_refused(tmp_path, settings):
    with pytest.raises(FeedlineError, match="or more"):
        span_corruption(vocabulary_in(tmp_path), *settings)


def test_a_length_that_the_densest_noise_cannot_fill_is_refused(tmp_path):
    with pytest.raises(FeedlineError, match="Set seq_length to 35"):
        span_corruption(vocabulary_in(tmp_path), 36, 0.5, 1)
    assert span_corruption(vocabulary_in(tmp_path), 35, 0.5, 1).spans == 17


def test_a_loaders_rows_are_the_datasets_windows_with_new_noise_each_epoch(tmp_path):
    loader = feedline.Loader(open_recipe(write_project(tmp_path), ["data.seq_length=40"]))
    streams = [np.fromfile(tmp_path / f"{name}.bin", np.uint16).tolist() for name in loader.sources]
    seen = collections.defaultdict(list)
    for batch in itertools.islice(loader, 40):
        keys = ("source", "sample", "encoder_tokens", "labels")
        for source, sample, *row in zip(*(batch[key].tolist() for key in keys), strict=True):
            assert rebuilt(*row, range(43, 143)) == streams[source][44 * sample : 44 * sample + 44]
            seen[source, sample].append(row)
    repeated = [rows for rows in seen.values() if len(rows) > 1]
    assert sum(rows[0] != rows[1] for rows in repeated) > 0.9 * len(repeated) > 50


def test_the_noise_is_the_same_on_any_number_of_ranks(tmp_path):
    recipe = write_project(tmp_path)
    slices = [feedline.Loader(recipe, rank, 4).batch(70)["labels"] for rank in range(4)]
    assert np.array_equal(np.concatenate(slices), feedline.Loader(recipe).batch(70)["labels"])


def test_the_noise_is_pinned(tmp_path):
    batch = feedline.Loader(open_recipe(write_project(tmp_path), ["data.seq_length=60"])).batch(99)
    sentinel_places = [(row >= 43).nonzero()[0].tolist() for row in batch["encoder_tokens"][:3]]
    assert sentinel_places == [[13, 16, 58], [11, 56, 58], [6, 49, 58]]
    assert batch["labels"][:3].tolist() == [
        [43, 12, 1, 35, 44, 38, 39, 40, 45, 22, 23, 24, 25, 1],
        [43, 40, 39, 38, 44, 6, 5, 45, 3, 42, 41, 40, 39, 1],
        [43, 4, 5, 6, 44, 16, 17, 18, 45, 27, 28, 29, 30, 1],
    ]

"""Sources that are for validation only, and a pass of one source."""

import pytest
from support.counting import resumed, take

from feedline import FeedlineError, Loader
from feedline.loading.loader import passes_by_source


@pytest.fixture
def recipe(counting, tmp_path):
    recipe = counting(split="8,2")
    recipe["data"]["sources"]["math"] = {"valid_path": str(tmp_path / "math")}
    return recipe


def first_tokens(loader):
    """By source, the first token of each real row of a pass."""
    found = {}
    for batch in loader:
        for source, sample, row in zip(
            batch["source"], batch["sample"], batch["tokens"], strict=True
        ):
            if sample >= 0:
                found.setdefault(loader.sources[source], []).append(int(row[0]))
    return found


def test_a_source_for_validation_leaves_training_as_it_was(counting, recipe):
    without = Loader(counting(split="8,2"))
    loader = resumed(recipe, without.state_dict())
    assert loader.sources == ["code", "web"]
    assert take(loader, 3) == take(without, 3)
    assert loader.state_dict() == without.state_dict()


@pytest.mark.parametrize("limit", [None, 3])
def test_each_source_can_be_had_alone(recipe, limit):
    expected = {
        "code": list(range(100_400, 100_492, 8))[:limit],
        "math": list(range(200_000, 200_082, 8))[:limit],
        "web": list(range(301_600, 301_992, 8))[:limit],
    }
    whole = Loader(recipe, split="valid", limit=limit)
    passes = passes_by_source(whole)
    assert list(passes) == list(expected)
    for name, tokens in expected.items():
        alone = Loader(recipe, split="valid", limit=limit, source=name)
        assert len(alone) == len(passes[name]) == -(-len(tokens) // 8)
        assert first_tokens(alone) == first_tokens(passes[name]) == {name: tokens}
    assert first_tokens(whole) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "valid", "source": "mat"}, r'no source "mat".*math'),
        ({"source": "web"}, "source is for the valid and test splits"),
        ({"split": "test", "source": "math"}, '"math" has no whole sample in the test split'),
    ],
)
def test_a_source_that_has_no_pass_is_refused(recipe, keys, message):
    recipe["data"]["split"] = "6,2,2"
    with pytest.raises(FeedlineError, match=message):
        Loader(recipe, **keys)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"valid_path": "a", "weight": 1}, "sources.a: weight is for training"),
        ({"weight": 1}, "sources.a: missing key `path`"),
        ({"valid_path": "a"}, "no source has a path, which the train split needs"),
    ],
)
def test_training_needs_a_path(source, message):
    with pytest.raises(FeedlineError, match=message):
        Loader({"data": {"seq_length": 8, "batch_size": 8, "sources": {"a": source}}})

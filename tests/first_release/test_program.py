"""A program written against the first release still runs, and gets what it got then."""

import json
from pathlib import Path

import pytest
from first_release.program import PARTS

PINNED = json.loads(Path(__file__).with_name("results.json").read_text())


def check(found, pinned, place):
    """A later release may add keys. A model's numbers may differ in their last digits."""
    if isinstance(pinned, dict):
        for key, value in pinned.items():
            assert key in found, f"{place} has lost {key}"
            check(found[key], value, f"{place}.{key}")
    elif isinstance(pinned, list):
        assert len(found) == len(pinned), place
        for number, value in enumerate(pinned):
            check(found[number], value, f"{place}[{number}]")
    elif isinstance(pinned, float) and place.startswith("training"):
        assert found == pytest.approx(pinned, rel=1e-4), place
    else:
        assert found == pinned, place


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
def test_the_program_gets_the_results_of_the_first_release(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check(part(), PINNED[part.__name__], part.__name__)

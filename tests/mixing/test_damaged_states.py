import copy
import random
import tracemalloc

import pytest

from feedline import FeedlineError, Mixer, RewardPolicy

SOURCES = {"a": range(9), "b": range(40)}
ODD = [None, True, -1, 0, 1, 7, 2**24, 2**60, 2**64, 10**400, 0.5, 1e308, float("nan"), "", "x"]
ODD += [[], {}, [[]], [[0, 2**60]], {"a": 2**60}, "\ud800", b"x"]


def rich_state():
    mixer = Mixer(SOURCES, 4, policy=RewardPolicy(), acknowledge=True, skip_steps=[(1, 2)])
    for step in range(3):
        mixer.acknowledge(next(mixer)[1:])
        mixer.refill("a", step)
        mixer.feedback({"b": 0.9})
    return mixer.state_dict()


def places(value):
    """(container, key) of every value inside."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("policy", [None, RewardPolicy()])
def test_a_mutated_state_is_refused_or_serves_and_never_grows_large(policy):
    rng, good, refused = random.Random(0), rich_state(), 0
    tracemalloc.start()
    try:
        for _ in range(500):
            state = copy.deepcopy(good)
            for _ in range(rng.randint(1, 2)):
                container, key = rng.choice(list(places(state)))
                container[key] = copy.deepcopy(rng.choice(ODD))
                if rng.random() < 0.1:
                    del container[key]
            mixer = Mixer(SOURCES, 4, policy=policy)
            try:
                mixer.load_state_dict(state)
                assert [next(mixer) for _ in range(3)][-1]
                mixer.state_dict()
            except FeedlineError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert 350 < refused < 500


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade feedline"),
        ({"version": 2}, "do not fit its version"),
        ({"step": 2**60}, "damaged"),
        ({"drawn": {"a": 1, "b": 1}, "pending": []}, "does not add up"),
        ({"pending": [10**6]}, "never made"),
        ({"history": []}, "does not start at step 0"),
    ],
)
def test_a_damaged_or_newer_state_is_refused_and_changes_nothing(change, message):
    mixer = Mixer(SOURCES, 4)
    with pytest.raises(FeedlineError, match=message):
        mixer.load_state_dict(rich_state() | change)
    assert next(mixer) == next(Mixer(SOURCES, 4))


@pytest.mark.parametrize("state", [None, "state.json", [], {}, {"model": 1}])
def test_something_else_than_a_state_is_refused(state):
    with pytest.raises(FeedlineError, match="not feedline's"):
        Mixer(SOURCES, 4).load_state_dict(state)

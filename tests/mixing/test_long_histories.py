"""Runs with so many changes that their history is packed."""

import hashlib
import json
import random
import tracemalloc
from collections import defaultdict

from feedline import Mixer
from feedline.mixing.mixer import mix_of


def restless(context):
    """Other counts at every step, at little cost."""
    names = list(context.sizes)
    counts = dict.fromkeys(names, context.batch_size // len(names))
    counts[names[context.step % len(names)]] += context.batch_size % len(names)
    return counts


def test_every_past_step_is_found_again_before_and_after_a_resume():
    sources = {"a": range(50), "b": range(7), "c": range(900)}
    mixer, served, steps_of = Mixer(sources, 4, policy=restless), [], defaultdict(set)
    for step in range(300):
        served.append(next(mixer) + mixer.refill("b", step % 5 // 3))
        for draw in served[-1]:
            steps_of[draw.source, draw.index].add(step)
    again = Mixer(sources, 4, policy=restless)
    again.load_state_dict(json.loads(json.dumps(mixer.state_dict())))
    for one in (mixer, again):
        for step in random.Random(0).sample(range(300), 300):
            assert one.batch(step) == served[step]
        for name in ("a", "b"):
            mix = mix_of(one)
            assert mix.steps_of(name, [3], 300, mix.spans[0]) == sorted(steps_of[name, 3])
    assert next(again) == next(mixer)


def test_a_policy_over_100_sources_keeps_under_half_a_kilobyte_a_step():
    sources = {f"s{number}": range(10**6) for number in range(100)}
    mix = mix_of(Mixer(sources, 1024, policy=restless))
    sizes = []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(192):
                mix.consume(mix.upcoming())
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert (sizes[1] - sizes[0]) / 192 < 500
    assert len(json.dumps(mix.state(), separators=(",", ":"))) / 384 < 500


def test_sources_that_run_out_one_by_one_keep_the_released_order():
    sources = {f"s{n}": range(20 + n * 37 % 101) for n in range(150)}
    weights = {name: 0.1 + n * 7919 % 887 / 100 for n, name in enumerate(sources)}
    mixer = Mixer(sources, 32, weights=weights, max_epochs=1, when_exhausted="share")
    draws = [(draw.source, draw.index) for batch in mixer for draw in batch]
    assert len(set(draws)) == len(draws) == sum(map(len, sources.values())) // 32 * 32
    assert hashlib.sha256(json.dumps(draws).encode()).hexdigest()[:16] == "250d03adbbca0883"

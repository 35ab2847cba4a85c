"""Mixer's speed, and the cost of restoring a state. Usage: python benchmarks/mixing.py"""

import json
import random
import time
import timeit
from itertools import islice

from harness import table

from feedline import Mixer, RewardPolicy, SchedulePolicy
from feedline.mixing.mixer import mix_of

SOURCES = {"a": list(range(10**6)), "b": list(range(10**5)), "c": list(range(10**3))}
WEIGHTS = {"a": 0.7, "b": 0.29, "c": 0.01}


def rules(size):
    return {
        "weights": {"weights": WEIGHTS},
        "quotas": {"quotas": {"a": size // 2, "b": size // 4, "c": size // 4}},
        "schedule": {"weights": WEIGHTS, "policy": SchedulePolicy({5: dict.fromkeys("abc", 1)})},
        "a policy (reward)": {"weights": WEIGHTS, "policy": RewardPolicy()},
    }


def million_draws_a_second(size, arguments):
    """The best of three runs of half a second, each from a new Mixer."""
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        draws = 0
        mixer = Mixer(SOURCES, size, **arguments)
        while (seconds := time.perf_counter() - start) < 0.5:
            draws += sum(map(len, islice(mixer, 50)))
        rates.append(draws / seconds / 1e6)
    return max(rates)


def restore_ms(step, arguments):
    """From JSON text to the first batch."""
    text = json.dumps(mix_of(Mixer(SOURCES, 256, **arguments)).state(step))

    def restore():
        mixer = Mixer(SOURCES, 256, **arguments)
        mixer.load_state_dict(json.loads(text))
        next(mixer)

    return 1000 * min(timeit.repeat(restore, number=1, repeat=50))


def late_step_seconds(count):
    """To look up a step by which most of `count` sources have run out and handed on their share."""
    draw = random.Random(0)
    sources = {f"s{number}": range(draw.randint(1000, 5000)) for number in range(count)}
    weights = {name: round(draw.uniform(0.1, 9), 3) for name in sources}
    step = sum(map(len, sources.values())) * 9 // 10 // 256

    def look_up():
        Mixer(sources, 256, weights=weights, max_epochs=1, when_exhausted="share").batch(step)

    return min(timeit.repeat(look_up, "gc.enable()", number=1, repeat=3))


def main():
    sizes = (32, 256, 4096)
    table(
        ["Mixer over lists, M draws/s", *(f"batch {size}" for size in sizes)],
        [[name, *(million_draws_a_second(n, rules(n)[name]) for n in sizes)] for name in rules(4)],
    )
    table(
        ["Restore and draw, ms", "at step 10", "at step 10^9"],
        [
            [name, restore_ms(10, arguments), restore_ms(10**9, arguments)]
            for name, arguments in islice(rules(256).items(), 3)
        ],
    )
    table(
        ["Sources that run out", "seconds to find a late step"],
        [[count, late_step_seconds(count)] for count in (100, 1000)],
    )


if __name__ == "__main__":
    main()

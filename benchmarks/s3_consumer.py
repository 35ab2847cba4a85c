"""One rank of benchmarks/s3.py: takes batches as its JSON argument says, and prints its timings."""

import json
import sys
import time


def consume(recipe, steps, rank=0, world_size=1, tokens_a_second=None, state=None):
    start = time.perf_counter()
    import feedline

    loader = feedline.Loader(recipe, rank=rank, world_size=world_size)
    if state:
        loader.load_state_dict(state)
    tokens = next(loader)["tokens"].size
    first = time.perf_counter()
    cpu_before = time.process_time()
    waited = early = 0.0
    for step in range(1, steps):
        if tokens_a_second:  # a late wake-up shortens the next sleep, but a wait does not
            due = first + waited + step * tokens / tokens_a_second
            time.sleep(max(0, due - time.perf_counter()))
        asked = time.perf_counter()
        next(loader)
        waited += time.perf_counter() - asked
        early = waited if step < 10 else early
    times = {"first": first - start, "waited": waited, "rest": time.perf_counter() - first}
    times["cpu"] = time.process_time() - cpu_before
    return times | {"early": early, "later state": loader.state_dict(step=loader.step + 100_003)}


if __name__ == "__main__":
    print(json.dumps(consume(**json.loads(sys.argv[1]))))

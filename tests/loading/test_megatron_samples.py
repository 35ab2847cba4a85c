"""`as_megatron` under a ramp, and from a later sample on."""

import pytest
from support.counting import take

from feedline import FeedlineError, Loader

RAMP = [{"step": 2, "batch_size": 6}, {"step": 5, "batch_size": 3}]


@pytest.mark.parametrize("start", [0, 1, 13])
def test_the_steps_of_a_ramp_lie_end_to_end(counting, start):
    recipe = counting(batch_size=2, schedule=RAMP, skip_steps=[[1, 3]])
    rows = [row for batch in take(Loader(recipe), 7) for row in batch["tokens"]]
    assert len(rows) == 2 + 2 * 6 + 4 * 3
    dataset = Loader(recipe).as_megatron(len(rows) - start, start=start)
    assert [item["tokens"].tolist() for item in dataset] == rows[start:]


def test_a_state_of_the_old_recipe_starts_a_new_length(counting):
    loader = Loader(counting(seq_length=16, on_new_length="restart"))
    loader.load_state_dict(Loader(counting()).state_dict(step=3))
    dataset = loader.as_megatron(40)
    rows = [row for batch in take(loader, 2) for row in batch["tokens"]]
    assert [dataset[item]["tokens"].tolist() for item in range(24, 40)] == rows


def test_a_far_item_is_found_at_once(counting):
    loader = Loader(counting(batch_size=1, schedule=[{"step": 10**9, "batch_size": 64}]))
    [item] = loader.as_megatron(1, start=10**9 + 64 * 10**6 + 5)
    assert item["tokens"].tolist() == loader.batch(10**9 + 10**6)["tokens"][5].tolist()


def test_start_counts_toward_max_epochs_and_wraps_in_a_pass(counting):
    loader = Loader(counting({"math": {"max_epochs": 1}}, batch_size=2, schedule=RAMP))
    assert len(loader.as_megatron(6, start=4)) == 6  # 2 + 2 + 6 of its 11 samples
    with pytest.raises(FeedlineError, match="max_epochs ends the run after 3 steps"):
        loader.as_megatron(6, start=5)
    with pytest.raises(FeedlineError, match="start is -1"):
        loader.as_megatron(6, start=-1)
    valid = Loader(counting({"math": 1}, split="1,1"), split="valid")
    assert [item["sample"].item() for item in valid.as_megatron(start=3)] == [3, 4, 0, 1, 2]

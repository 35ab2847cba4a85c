import itertools
import random
import re
import tomllib

import pytest
from support.t5 import T5_BASE, tiny_config

from feedline import FeedlineError
from feedline.recipe.training import ParallelTable, TrainTable
from feedline.training.layout import BatchShape, plan_layout
from feedline.training.optimizer import learning_rate

SHAPES = BatchShape(32, 512, 114)


def test_any_request_is_planned_soundly_or_refused_with_a_layout_that_works():
    chance, refused = random.Random(0), 0
    for _ in range(1500):
        config = tiny_config(layers=(chance.randint(1, 7), chance.randint(1, 7)))
        shapes = BatchShape(chance.choice([8, 24, 40]), 16, chance.randint(2, 40))
        launched = chance.choice([None, None, 2, 4, 8])
        table = ParallelTable(
            pipeline=chance.randint(1, 6),
            split_rank=chance.choice([None, None, 0, 1, 2, 3]),
            data_parallel=chance.choice([None, None, 2, 3]),
            microbatches=chance.choice([None, None, 2, 4, 6]),
            schedule=chance.choice(["1f1b", "gpipe", "interleaved"]),
        )
        try:
            layout = plan_layout(table, config, shapes, launched)
        except FeedlineError as error:
            refused += 1
            advice = re.search("This would work: (.*)", str(error))[1]
            table = ParallelTable(**tomllib.loads(advice.replace(", ", "\n")))
            layout = plan_layout(table, config, shapes, launched)
        assert list(itertools.chain(*layout.stages)) == list(range(config.depth))
        assert all(layout.stages)
        assert shapes.batch_size % (layout.replicas * layout.microbatches) == 0
        assert launched in (None, layout.world_size)
        if table.pipeline > 1:
            starts = [stage.start for stage in layout.stages]
            assert table.split_rank in (None, starts.index(config.encoder.layers))
    assert 300 < refused < 1300


def test_a_refusal_gives_the_cause_and_changes_no_more_than_it_must():
    with pytest.raises(FeedlineError) as refusal:
        plan_layout(ParallelTable(pipeline=4, split_rank=3, microbatches=2), T5_BASE, SHAPES)
    assert str(refusal.value) == (
        "[parallel]: 1f1b needs a microbatch for each of the 4 stages. This would work: "
        'pipeline = 4, split_rank = 3, data_parallel = 1, microbatches = 8, schedule = "1f1b"'
    )


@pytest.mark.parametrize(
    ("layers", "sizes"),
    [((12, 12), [6, 6, 6, 6]), ((24, 3), [8, 8, 8, 3]), ((2, 21), [2, 7, 7, 7])],
)
def test_the_chosen_split_follows_the_depths(layers, sizes):
    config = tiny_config(layers=layers, vocab_size=2)
    layout = plan_layout(ParallelTable(pipeline=4), config, BatchShape(8, 16, 8))
    assert [len(stage) for stage in layout.stages] == sizes


def test_the_stage_with_the_head_gets_fewer_layers():
    layout = plan_layout(ParallelTable(pipeline=4, split_rank=1), T5_BASE, BatchShape(8, 128, 128))
    assert len(layout.stages[-1]) < len(layout.stages[-2])


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [0.5, 1, 1, 1, 1, 1, 1, 1]),
        (
            {"decay": "linear", "decay_steps": 6, "min_lr": 0.2},
            [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2],
        ),
        ({"decay": "cosine"}, [0.5, 1, 1, 0.933, 0.75, 0.5, 0.25, 0.067]),
        ({"decay": "inverse_sqrt"}, [0.5, 1, 0.816, 0.707, 0.632, 0.577, 0.535, 0.5]),
    ],
)
def test_the_learning_rate_warms_up_and_decays(settings, rates):
    train = TrainTable(steps=8, output_dir="unused", lr=1, warmup_steps=2, **settings)
    assert [learning_rate(train, step) for step in range(8)] == pytest.approx(rates, abs=1e-3)

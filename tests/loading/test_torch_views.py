import copy
import traceback

import pytest
from support.counting import joined, plain, resumed, take

from feedline import FeedlineError, Loader

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")

AWKWARD = {"skip_steps": [[2, 5]], "schedule": [{"step": 9, "weights": {"code": 1}}]}


def stateful(loader, workers):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(loader.as_torch(), batch_size=None, num_workers=workers)


def refused(batches, message, kind=FeedlineError):
    iterator = iter(batches)
    with pytest.raises(kind, match=message):
        next(iterator)
    iterator._shutdown_workers()  # left to the garbage collector, each would take 5 s


@pytest.mark.parametrize("keys", [AWKWARD, AWKWARD | {"read_ahead": "1M"}])
@pytest.mark.parametrize("workers", [0, 2, 3])
def test_a_dataloader_serves_the_same_batches_and_resumes_by_step(counting, workers, keys):
    recipe = counting(**keys)
    expected, loader = take(Loader(recipe, 1, 2), 14), Loader(recipe, 1, 2)
    assert take(loader, 1) == expected[:1]  # so workers fork from a loader that has read
    served = take(DataLoader(loader.as_torch(), batch_size=None, num_workers=workers), 6)
    loader = resumed(recipe, loader.state_dict(step=served[-1]["step"] + 1), 1, 2)
    served += take(DataLoader(loader.as_torch(), batch_size=None, num_workers=workers), 7)
    assert served == expected[1:]


def test_spawned_workers_serve_the_same_batches(counting):
    view = Loader(counting()).as_torch()
    batches = DataLoader(view, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert take(batches, 3) == take(Loader(counting()), 3)


def test_a_state_without_a_step_is_refused_once_workers_have_run_ahead(counting):
    loader = Loader(counting())
    batch = next(iter(DataLoader(loader.as_torch(), batch_size=None, num_workers=2)))
    assert isinstance(batch["tokens"], torch.Tensor)
    with pytest.raises(FeedlineError, match=r"state_dict\(step="):
        loader.state_dict()
    loader.load_state_dict(loader.state_dict(step=1))
    assert loader.state_dict()["step"] == 1


@pytest.mark.filterwarnings("error:This loop repeats")
def test_a_second_loop_over_workers_warns_that_it_repeats(counting):
    loader = Loader(counting())
    batches = DataLoader(loader.as_torch(), batch_size=None, num_workers=2)
    take(batches, 3)
    loader.load_state_dict(loader.state_dict(step=3))
    assert take(batches, 1)[0]["step"] == 3
    refused(batches, "repeats the batches from step 3", UserWarning)
    with pytest.raises(UserWarning, match="repeats the batches from step 3"):
        iter(DataLoader(loader.as_torch(), batch_size=None))


def test_persistent_workers_refuse_to_serve_past_a_state_that_they_never_saw(counting):
    loader = Loader(counting())
    batches = DataLoader(loader.as_torch(), None, num_workers=2, persistent_workers=True)
    take(batches, 3)
    loader.load_state_dict(loader.state_dict(step=3))
    refused(batches, "Make a new DataLoader")
    batches = DataLoader(loader.as_torch(), None, num_workers=2, persistent_workers=True)
    iterator = iter(batches)
    assert next(iterator)["step"] == 3
    iterator._shutdown_workers()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_resumes_exactly_again_and_again(counting, workers):
    recipe, served, state = counting(**AWKWARD), [], {}
    for steps in (0, 1, 3, 4, 1, 5):
        batches = stateful(Loader(recipe), workers)
        batches.load_state_dict(state)
        served += take(batches, steps)
        state = copy.deepcopy(batches.state_dict())
    assert served == take(Loader(recipe), 14)


@pytest.mark.parametrize(
    "change",
    [
        {"sources": {"code": 1, "web": 1}},
        {"schedule": [{"step": 4, "batch_size": 2}]},
        {"seq_length": 4, "on_new_length": "restart"},
    ],
)
def test_stateful_workers_refuse_a_changed_mix_and_say_how_to_resume(counting, change):
    batches = stateful(Loader(counting()), 2)
    take(batches, 3)
    changed = stateful(Loader(counting(**change)), 2)
    changed.load_state_dict(batches.state_dict())
    with pytest.raises(FeedlineError, match="Resume through the Loader") as caught:
        take(changed, 1)
    traceback.clear_frames(caught.tb)  # or the workers linger, and take 5 s each to collect


def test_a_loader_gives_no_state_for_a_past_that_only_its_stateful_workers_know(counting):
    recipe, at_change = counting({"code": 1, "web": 1}), Loader(counting()).state_dict(10)
    truth = resumed(recipe, at_change)
    batches = stateful(resumed(recipe, at_change), 2)
    take(batches, 3)
    unaware, aware = Loader(recipe), resumed(recipe, at_change)
    for loader in (unaware, aware):
        restored = stateful(loader, 2)
        restored.load_state_dict(batches.state_dict())
        assert take(restored, 1) == [plain(truth.batch(13))]
    assert aware.state_dict(step=14) == truth.state_dict(step=14)
    for ask in (unaware.state_dict, unaware.batch):
        with pytest.raises(FeedlineError, match="does not know that past"):
            ask(14)
    unaware.load_state_dict(at_change)
    assert unaware.state_dict(step=14) == truth.state_dict(step=14)


@pytest.mark.parametrize("make", [stateful, None])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_loop_over_a_validation_view_is_one_whole_pass(counting, workers, make):
    loader = Loader(counting(split="8,1,1"), split="valid")
    expected = [plain(loader.batch(step)) for step in range(len(loader))]
    batches = (
        make(loader, workers)
        if make
        else DataLoader(
            loader.as_torch(), None, num_workers=workers, persistent_workers=workers > 0
        )
    )
    assert list(map(plain, batches)) == list(map(plain, batches)) == expected


def test_a_policy_runs_without_workers_only(counting):
    recipe = counting(policy="reward")
    assert take(stateful(Loader(recipe), 0), 4) == take(Loader(recipe), 4)
    refused(DataLoader(Loader(recipe).as_torch(), None, num_workers=1), "num_workers=0")
    with pytest.raises(FeedlineError, match="policy"):
        Loader(recipe).as_megatron(8)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_map_dataset_under_megatrons_sampling_gives_the_global_batches(counting, workers):
    """Megatron deals consecutive micro-batches to the ranks in turn, from `consumed_samples` on."""
    recipe = counting(**AWKWARD)
    expected, dataset = take(Loader(recipe), 12)[3:], Loader(recipe, 1, 2).as_megatron(12 * 8)
    ranks = []
    for rank in range(2):
        sampler = [[first, first + 1] for first in range(3 * 8 + 2 * rank, len(dataset), 4)]
        micro_batches = DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
        ranks.append([plain(batch) | {"step": None} for batch in micro_batches])
    dealt = [batch for turn in zip(*ranks, strict=True) for batch in turn]
    steps = [joined(dealt[first : first + 4]) for first in range(0, len(dealt), 4)]
    assert steps == [batch | {"step": None} for batch in expected]


def test_the_map_dataset_follows_a_change_of_batch_size_on_resume(counting):
    loader = resumed(
        counting({"code": 1, "web": 1}, batch_size=3), Loader(counting()).state_dict(2)
    )
    rows = [
        row for batch in take(Loader(counting()), 2) + take(loader, 5) for row in batch["tokens"]
    ]
    assert [item["tokens"].tolist() for item in loader.as_megatron(len(rows))] == rows


def test_the_map_dataset_masks_padding_and_refuses_more_than_there_is(counting):
    dataset = Loader(counting({"math": 1}, split="1,1"), split="valid").as_megatron()
    assert [item["sample"].item() for item in dataset] == [0, 1, 2, 3, 4]
    assert dataset[0]["loss_mask"].all()
    assert not dataset[None]["loss_mask"].any()
    with pytest.raises(FeedlineError, match="max_epochs ends the run"):
        Loader(counting({"math": {"max_epochs": 1}})).as_megatron(9)


def test_the_map_dataset_of_a_validation_split_repeats_it_to_any_length(counting):
    dataset = Loader(counting({"math": 1}, split="1,1"), split="valid").as_megatron(12)
    assert [item["sample"].item() for item in dataset] == [0, 1, 2, 3, 4] * 2 + [0, 1]

from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import adapters
from support.counting import plain
from support.loopback import run_ranks
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, modeling_flash_attention_utils

from feedline import FeedlineError, Loader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def gpt2():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    return GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("new_model", [adapters.new_model, gpt2])
@pytest.mark.parametrize(("size", "flatten"), [(None, False), (2, False), (4, True)])
@pytest.mark.parametrize("keys", [{}, {"reset_position_ids": False, "cu_seqlens": True}])
def test_a_steps_losses_add_up_to_those_of_its_documents_run_alone(
    make_recipe, new_model, size, flatten, keys
):
    model = new_model()
    expected = adapters.mean_loss(model, Loader(make_recipe()).batch(0))
    batches = Loader(make_recipe(**keys)).as_torch("transformers", size, flatten)
    parts = list(islice(batches, 8 // (size or 8)))
    assert [part.ends_step for part in parts] == [False] * (len(parts) - 1) + [True]
    assert len(parts[0]["input_ids"]) == (1 if flatten else size or 8)
    torch.testing.assert_close(sum(model(**part).loss for part in parts), expected)
    leaking = sum(model(**part | {"use_cache": True}).loss for part in parts)
    assert abs(leaking - expected) > 1e-3


@pytest.mark.parametrize(
    ("size", "flatten", "keys"),
    [
        (8, False, {}),
        (8, True, {}),
        (2, False, {"reset_position_ids": False, "cu_seqlens": True}),
        (2, True, {"reset_position_ids": False}),
    ],
)
def test_the_bounds_for_flash_attention_are_those_that_transformers_derives(
    make_recipe, size, flatten, keys
):
    derive = modeling_flash_attention_utils.prepare_fa_kwargs_from_position_ids
    for batch in islice(Loader(make_recipe(**keys)).as_torch("transformers", size, flatten), 4):
        (bounds, _), (longest, _) = derive(batch["position_ids"].reshape(1, -1))
        for side in "qk":
            torch.testing.assert_close(batch[f"cu_seq_lens_{side}"], bounds)
            assert batch[f"max_length_{side}"] == longest


def test_microbatches_follow_a_ramp_and_skipped_steps(make_recipe):
    recipe = make_recipe(skip_steps=[[1, 2]], schedule=[{"step": 3, "batch_size": 12}])
    batches = Loader(recipe, 1, 2).as_torch("feedline", microbatch_size=2)
    parts = list(islice(DataLoader(batches, batch_size=None), 7))
    assert [part["step"] for part in parts] == [0, 0, 2, 2, 3, 3, 3]
    assert [part.ends_step for part in parts] == [False, True, False, True, False, False, True]
    for key, rows in Loader(recipe, 1, 2).batch(3).items():
        if key != "step":
            assert torch.cat([part[key] for part in parts[4:]]).tolist() == rows.tolist()
    with pytest.raises(FeedlineError, match=r"a rank 6 rows.* Use 2"):
        Loader(recipe, 1, 2).as_torch("feedline", microbatch_size=4)


@pytest.mark.parametrize("keys", ["plain", "policy", "read_ahead"])
def test_a_state_from_within_a_step_serves_that_step_again(make_recipe, keys):
    options = {"policy": {"policy": make_recipe.policy}, "read_ahead": {"read_ahead": "1M"}}
    recipe = make_recipe(**options.get(keys, {}))
    batches = Loader(recipe).as_torch("feedline", microbatch_size=4)
    states, served = [], []
    for _ in range(7):
        states.append(batches.state_dict())
        served.append(plain(next(iter(batches))))
    for taken in (3, 4, 1):
        batches.load_state_dict(states[taken])
        first = taken - taken % 2
        assert [plain(part) for part in islice(batches, 3)] == served[first : first + 3]


@pytest.mark.parametrize("later", [{"up": 1, "down": 1, "leaps": 2}, {"down": 1}])
def test_the_state_survives_a_distributed_checkpoint_with_other_sources(
    make_recipe, tmp_path, later
):
    first = Loader(make_recipe(policy=make_recipe.policy))
    batches = first.as_torch("transformers")
    first.feedback({"down": 0.004})
    list(islice(batches, 3))
    dcp.save({"data": batches}, checkpoint_id=tmp_path / "saved")
    resumed, expected = (Loader(make_recipe(later, policy=make_recipe.policy)) for _ in range(2))
    dcp.load({"data": resumed.as_torch("transformers")}, checkpoint_id=tmp_path / "saved")
    expected.load_state_dict(first.state_dict())
    assert resumed.step == 3
    assert resumed.state_dict() == expected.state_dict()


@pytest.mark.parametrize("stateful", [lambda loader: loader, Loader.as_torch])
def test_a_state_that_a_distributed_checkpoint_took_apart_names_the_way_out(
    make_recipe, tmp_path, stateful
):
    loader = Loader(make_recipe())
    next(loader)
    with pytest.warns(match=r'as_torch\(format="feedline"\)'):
        dcp.save({"data": stateful(loader)}, checkpoint_id=tmp_path / "saved")
    fewer = stateful(Loader(make_recipe({"up": 1})))
    refused = pytest.raises(FeedlineError, match=r'as_torch\(format="feedline"\)')
    with pytest.warns(match="takes this state apart"), refused:
        dcp.load({"data": fewer}, checkpoint_id=tmp_path / "saved")


class Reversing(Loader):
    def __next__(self):
        batch = super().__next__()
        return batch | {"tokens": batch["tokens"][:, ::-1].copy()}


@pytest.mark.parametrize(("format", "workers"), [(None, 0), (None, 2), ("feedline", 0)])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_views_draw_through_a_subclass(make_recipe, format, workers):
    view = Reversing(make_recipe()).as_torch(format)
    served = list(islice(DataLoader(view, batch_size=None, num_workers=workers), 3))
    for batch, expected in zip(served, Loader(make_recipe()), strict=False):
        assert batch["tokens"].flip(1).tolist() == expected["tokens"].tolist()


def test_a_pass_starts_again_and_its_padding_has_no_loss(make_recipe):
    loader = Loader(make_recipe(), split="valid", limit=5)
    batches = loader.as_torch("transformers", microbatch_size=2)
    model = adapters.new_model()
    for _ in range(2):
        losses = [model(**part).loss.item() for part in batches]
        assert len(losses) == 8 and min(losses[:5]) > 0 and losses[5:] == [0, 0, 0]


def test_what_a_format_cannot_do_is_refused(make_recipe):
    loader = Loader(make_recipe())
    for options, message in [
        ({"format": "hf"}, 'Use "transformers"'),
        ({"flatten": True}, "needs format"),
        ({"microbatch_size": 0}, "microbatch_size"),
    ]:
        with pytest.raises(FeedlineError, match=message):
            loader.as_torch(**options)
    with_workers = iter(DataLoader(loader.as_torch("feedline"), batch_size=None, num_workers=1))
    with pytest.raises(FeedlineError, match="num_workers=0"):
        next(with_workers)
    with_workers._shutdown_workers()
    with pytest.warns(match="this rank's loss tokens alone"):
        next(Loader(make_recipe(), 0, 2).as_torch("transformers"))


def test_a_prepared_dataloader_is_refused_on_every_rank(make_recipe):
    assert run_ranks(2, adapters.prepare_dataloaders, make_recipe()) == [0, 0]

"""The splits, samples and masks of megatron-core's own GPTDataset."""

import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support.commands import run
from support.counting import write_counting, write_tokens

from feedline import Loader, TokenDataset

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    gpt = pytest.importorskip("megatron.core.datasets.gpt_dataset")
    building = pytest.importorskip("megatron.core.datasets.blended_megatron_dataset_builder")


def megatron_splits(prefix, split, seq_length, **flags):
    config = gpt.GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_length,
        blend=([prefix], None),
        split=split,
        tokenizer=SimpleNamespace(vocab_size=None, eod=0, unique_identifiers={}),
        reset_attention_mask=False,
        create_attention_mask=False,
        **{"eod_mask_loss": False, "reset_position_ids": False} | flags,
    )
    builder = building.BlendedMegatronDatasetBuilder
    return builder(gpt.GPTDataset, [None] * 3, lambda: True, config).build()


@pytest.mark.parametrize(
    ("split", "count"), [("1,1,1", 10), ("969/30/1", 1500), ("1 1 2", 10), ("0.7_0.15_0.15", 30)]
)
def test_each_split_holds_the_documents_that_megatron_gives_it(tmp_path, split, count):
    prefix = write_counting(tmp_path / "a", [3] * count, 1)
    recipe = {"seq_length": 1, "batch_size": 1, "blend": prefix, "split": split, "shuffle": "none"}
    for name, theirs in zip(
        ("train", "valid", "test"), megatron_splits(prefix, split, 1), strict=True
    ):
        loader = Loader({"data": recipe | {"batch_size": len(theirs)}}, split=name)
        batch = next(loader)
        assert sorted({*(batch["tokens"].ravel() - 1) // 3}) == theirs.indices.tolist()
        assert batch["sample"].tolist() == list(range(len(theirs)))
        assert next(loader, {"epoch": [1]})["epoch"][0] == 1


@pytest.mark.parametrize(("mask", "reset"), list(itertools.product([False, True], repeat=2)))
def test_an_epoch_holds_megatrons_items(tmp_path, mask, reset):
    # One sequence with end tokens inside it, since Megatron shuffles sequences before it packs.
    tokens = np.random.default_rng(0).integers(0, 5, 16 * 40 + 7)
    prefix = write_tokens(tmp_path / "a", [tokens])
    flags = {"eod_mask_loss": mask, "reset_position_ids": reset}
    theirs = megatron_splits(prefix, "1", 16, **flags)[0]
    recipe = {"seq_length": 16, "batch_size": 8, "blend": prefix, "eod_id": 0, **flags}
    ours = Loader({"data": recipe}).as_megatron(len(theirs))

    def items(dataset):
        found = (dataset[index] for index in range(len(dataset)))
        return sorted([(str(i[key].dtype), i[key].tolist()) for key in theirs[0]] for i in found)

    assert items(ours) == items(theirs)


def test_megatron_serves_packed_rows_whole(tmp_path):
    documents = [[n + 1] * (n % 13 + 1) + [0] for n in range(100)]
    prefix = str(tmp_path / "packed")
    run(
        "merge", write_tokens(tmp_path / "a", documents), "-o", prefix, "--pack", 16, "--workers", 1
    )
    flags = {"eod_mask_loss": True, "reset_position_ids": True}
    theirs = megatron_splits(prefix, "1", 16, **flags)[0]
    loader = Loader({"data": {"seq_length": 16, "batch_size": 1, "blend": prefix}})
    rows = len(TokenDataset(prefix))
    ours = {tuple(batch["tokens"][0].tolist()): batch for batch in map(loader.batch, range(rows))}
    assert len(theirs) == rows - 1  # it reads one token more, which its last row lacks
    for number in range(len(theirs)):
        item = theirs[number]
        own = ours.pop(tuple(item["tokens"].tolist()))
        learnt = own["loss_mask"][0] == 1
        assert item["loss_mask"].tolist() == own["loss_mask"][0].tolist()
        for key in ("labels", "position_ids"):
            assert item[key].numpy()[learnt].tolist() == own[key][0, learnt].tolist()


def test_megatron_can_tell_the_splits_apart(counting):
    for split in gpt.Split:
        dataset = Loader(counting(split="8,1,1"), split=split.name).as_megatron(8)
        assert dataset.split is dataset.index_split is split


def test_a_job_that_switches_at_half_an_epoch_repeats_half_of_the_rest(tmp_path):
    prefix = write_counting(tmp_path / "a", [40] * 400, 1)
    theirs = megatron_splits(prefix, "1,0,0", 8)[0]
    half = len(theirs) // 2
    seen = {token for i in range(half) for token in theirs[i]["tokens"].tolist()}
    loader = Loader({"data": {"seq_length": 8, "batch_size": 1, "blend": prefix}})
    rest = loader.as_megatron(half, start=half).__getitems__(range(half))
    repeats = [token in seen for item in rest for token in item["tokens"].tolist()]
    assert np.mean(repeats) == pytest.approx(0.5, abs=0.04)

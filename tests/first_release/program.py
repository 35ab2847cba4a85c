"""A user's program, written against feedline 0.1.0. It must keep working without an edit.

It uses public names, commands, flags and recipe keys only. Each part runs in an empty working
directory and returns JSON values. results.json is what this file printed under that release:
never write it with a later one.
"""

import contextlib
import hashlib
import io
import json
import os
import pickle
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import feedline

SPECIAL = ["<pad>", "</s>", "<unk>"]
WORDS = [f"w{number}" for number in range(40)]


def command(line):
    """`python -m feedline ...` in this process. Gives what it printed."""
    out = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["feedline", *line.split()]),
        contextlib.redirect_stdout(out),
    ):
        try:
            runpy.run_module("feedline", run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, line
    return out.getvalue()


def printed_json(line):
    return json.loads(command(f"{line} --json").replace(os.getcwd(), "."))


def digest(*paths):
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in paths)).hexdigest()[:16]


def dataset_digest(prefix):
    return digest(f"{prefix}.bin", f"{prefix}.idx")


def summary(batches, steps):
    """Each array of the next batches as its dtype, its shape and a digest of its values."""
    batches = iter(batches)
    taken = [next(batches) for _ in range(steps)]
    result = {"steps": [batch["step"] for batch in taken]}
    for key in sorted(taken[0].keys() - {"step"}):
        values = json.dumps([batch[key].tolist() for batch in taken]).encode()
        kind = f"{taken[0][key].dtype} {list(taken[0][key].shape)}"
        result[key] = f"{kind} {hashlib.sha256(values).hexdigest()[:16]}"
    return result


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def text(number, stride):
    return " ".join(WORDS[(number * 7 + stride * n) % 40] for n in range(3 + number * 5 % 23))


def write_tokenizer(folder):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": n, "content": word, "special": True} | flags for n, word in enumerate(SPECIAL)]
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    config = {
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def prepare_two_sources():
    write_tokenizer("words")
    write_rows("web.jsonl", [{"text": text(n, 1)} for n in range(120)])
    write_rows("code.jsonl", [{"file": {"body": text(n, 3)}} for n in range(50)])
    command("prepare web.jsonl -o web --tokenizer words --shuffle --seed 3 --workers 1")
    command("prepare code.jsonl --output code --tokenizer words --key file.body --workers 1")


def jobs():
    prepare_two_sources()
    Path("odd.jsonl").write_text('{"text": "w1 w2"}\n\nnot JSON\n{"text": ""}\n{"text": "w3"}')
    resources = "--workers 1 --memory 256M --scratch scratch --overwrite"
    for line in [
        "prepare odd.jsonl -o odd --tokenizer words --on-error skip --max-record-size 1M --no-eod",
        "prepare web.jsonl -o few --tokenizer words --shuffle --count 9 --eod-token <pad>",
        "merge web code -o both --shuffle --seed 5",
        "shuffle web.jsonl -o mixed.jsonl --seed 7",
        "shuffle web.jsonl code.jsonl -o part.jsonl --shards 3 --seed 7",
    ]:
        command(f"{line} {resources}")
    command("index web.jsonl --workers 1")
    command("verify both --tokenizer words")
    command(
        "megatron-preprocess --input web.jsonl --output-prefix megatron --json-keys text "
        "--append-eod --tokenizer-type HuggingFaceTokenizer --tokenizer-model words --workers 1"
    )
    prefixes = ["web", "code", "odd", "few", "both", "megatron_text_document"]
    return {
        "datasets": {prefix: dataset_digest(prefix) for prefix in prefixes},
        "origins": digest("both.meta/origins.bin", "both.meta/checksums.bin"),
        "shuffled": digest("mixed.jsonl"),
        "shards": {path.name: digest(path) for path in sorted(Path().glob("part*.jsonl"))},
        "inspect": printed_json("inspect odd"),
        "document": printed_json("inspect both --document 11"),
    }


def datasets():
    with feedline.TokenWriter("own", dtype="int32", overwrite=True) as writer:
        writer.add_document([70_000, 1, 2, 3], lengths=[1, 3])
        writer.add_document(range(5))
    tokens = pickle.loads(pickle.dumps(feedline.TokenDataset("own", cache_dir="cache")))
    Path("rows.jsonl").write_text('{"a": 1}\n\n[2]\n"three"\n')
    rows = pickle.loads(pickle.dumps(feedline.JsonlDataset("rows.jsonl", cache_dir="cache")))
    try:
        feedline.TokenDataset("missing")
    except feedline.FeedlineError:
        is_refused = True
    return {
        "files": dataset_digest("own"),
        "sequences": [sequence.tolist() for sequence in tokens[:]],
        "part": tokens.get(2, offset=1, length=2).tolist(),
        "index": [tokens.sequence_lengths.tolist(), tokens.document_indices.tolist()],
        "kind": [str(tokens.dtype), tokens.sequence_modes, os.path.basename(tokens.prefix)],
        "rows": [[rows.line(number), rows[number]] for number in range(len(rows))],
        "a missing one is refused": is_refused,
    }


CAUSAL_RECIPE = """
[data]
seq_length = 8
batch_size = 6
seed = 1234
split = "8,1,1"
shuffle = "block"
block_size = 4
lanes = 3
skip_steps = [[2, 4]]
schedule = [{ step = 7, weights = { web = 1, code = 2 } }]
when_exhausted = "share"
eod_mask_loss = true
reset_position_ids = true
cu_seqlens = true
read_ahead = "1M"
sources.web = { path = "we*", weight = 0.7 }
sources.code = { path = ["code"], weight = 0.3, max_epochs = 1, test_path = "web" }
"""


def loading():
    from torch.utils.data import DataLoader

    prepare_two_sources()
    Path("recipe.toml").write_text(CAUSAL_RECIPE)
    with feedline.Loader("recipe.toml", rank=1, world_size=2) as loader:
        results = {"train": summary(loader, 40), "late": summary([loader.batch(10**9)], 1)}
        results["shape"] = [loader.sources, loader.batch_size, loader.rank, loader.world_size]
        results["state"] = loader.state_dict(step=9)
    Path("state.json").write_text(json.dumps(results["state"]))
    with feedline.Loader(Path("recipe.toml")) as loader:
        loader.load_state_dict(results["state"])
        loader = pickle.loads(pickle.dumps(loader))
        view = loader.as_torch()
        results["torch"] = summary(DataLoader(view, batch_size=None), 5)
        results["torch state"] = [view.state_dict()["rules"], loader.step]
        results["megatron"] = {k: v.tolist() for k, v in loader.as_megatron(99)[50].items()}
        loader.close()
    for split in ("valid", "test"):
        with feedline.Loader("recipe.toml", 0, 1, split, limit=7) as loader:
            results[split] = summary(loader, len(loader))
            results[f"{split} state"] = loader.state_dict()["sources"]
    write_rows("pairs.jsonl", [{"q": text(n, 1), "a": text(n, 2)} for n in range(30)])
    pairs = {"path": "pairs.jsonl", "input_key": "q", "target_key": "a", "input_prefix": "w0 "}
    quotas = {"web": {"path": "web", "quota": 3}, "code": {"path": "code", "quota": 1}}
    for name, keys in {
        "blend": {"blend": "2 web 1 code", "policy": "temperature"}
        | {"policy_options": {"temperature": 2}},
        "spans": {"objective": "span_corruption", "sources": quotas, "shuffle": "none"}
        | {"noise_density": 0.3, "mean_span_length": 2.0},
        "pairs": {"objective": "seq2seq", "sources": {"pairs": pairs}, "tokenizer": "words"}
        | {"target_length": 6, "eod_id": 2, "cache_dir": "cache"},
    }.items():
        loader = feedline.Loader({"data": {"seq_length": 12, "batch_size": 4} | keys})
        results[name] = summary(loader, 10) | {"state": loader.state_dict()}
    results["plan"] = printed_json("plan recipe.toml --steps 300 --state state.json")
    results["trace"] = printed_json("trace recipe.toml --step 8")
    results["steps"] = printed_json("trace recipe.toml --file code.jsonl --line 5 --steps 90")
    return results


def own_policy(context):
    context.state["seen"] = context.state.get("seen", 0) + context.feedback.get("a", 0)
    behind = min(context.sizes, key=lambda name: context.drawn[name] / context.weights[name])
    return context.share({behind: context.batch_size, "c": 1 + context.step % 2})


def mixing():
    sources = {"a": range(100), "b": list("abcdefghij"), "c": range(7)}
    weights = {"a": 0.5, "b": 0.3, "c": 0.2}
    results = {}
    for name, arguments in {
        "weights": {"weights": weights, "max_epochs": {"c": 1}, "when_exhausted": "share"},
        "quotas": {"quotas": {"a": 3, "b": 2, "c": 1}, "shuffle": False, "skip_steps": [(1, 3)]},
        "proportional": {"policy": feedline.ProportionalPolicy()},
        "temperature": {"policy": feedline.TemperaturePolicy(temperature=3)},
        "schedule": {"policy": feedline.SchedulePolicy(weights_by_step={2: {"b": 1, "c": 1}})},
        "reward": {"policy": feedline.RewardPolicy(smoothing=0.5, floor=0.2, low=0, high=2)},
        "own": {"weights": weights, "policy": own_policy},
    }.items():
        mixer = feedline.Mixer(sources, 6, seed=9, rank=1, world_size=2, **arguments)
        draws = []
        for step in range(8):
            draws += next(mixer) + mixer.refill("a", [step % 2, step % 3])
            mixer.feedback({"a": step / 4})
        draws += mixer.batch(5)
        served = " ".join(f"{d.id}:{d.source}{d.index}/{d.epoch}={d.item}" for d in draws)
        results[name] = [served, mixer.step, mixer.drawn, json.dumps(mixer.state_dict())]
    mixer = feedline.Mixer(sources, batch_size=4, acknowledge=True)
    mixer.acknowledge(next(mixer)[1:3])
    mixer.load_state_dict(mixer.state_dict())
    results["pending"] = [draw.id for draw in next(mixer) if isinstance(draw, feedline.Draw)]
    return results


def sampling():
    sampler = feedline.WeightedSampler([1, 0, 3, 2], 3, 4, seed=5, rank=1, world_size=2)
    sampler.set_epoch(2)
    results = {"rows": list(sampler), "state": sampler.state_dict(step=1)}
    sampler.load_state_dict(results["state"])
    results["resumed"] = list(sampler)
    write_rows("a.json", [{"audio_filepath": f"{n}.wav", "duration": n} for n in range(9)])
    entries = {
        "books": {"manifest_path": "a.json", "max_duration": 4},
        "calls": {"manifest_path": Path("a.json"), "audio_dir": "/calls", "sample_weight": 3},
    }
    speech = feedline.SpeechManifests(entries, min_duration=1, max_duration=7)
    sampler = speech.sampler(batch_size_per_rank=2, steps_per_epoch=3, seed=1)
    rows = json.dumps([speech[index] for index in sampler]).replace(os.getcwd(), ".")
    return results | {"speech": rows, "report": speech.report(), "then": sampler.state_dict()}


TRAINING_RECIPE = """
[data]
objective = "span_corruption"
seq_length = 12
batch_size = 4
split = "9,1"
blend = [3, "web", 1, "code"]

[model]
d_model = 8
d_ff = 16
heads = 2
d_head = 4
dropout = 0.1
activation = "gated_gelu"
tied_head = false
buckets = 8
max_distance = 16
encoder = { layers = 1, positions = "relative" }
decoder.layers = 1

[parallel]
pipeline = 1
microbatches = 2

[train]
steps = 2
output_dir = "run"
seed = 7
lr = 0.01
warmup_steps = 1
decay = "cosine"
decay_steps = 4
min_lr = 0.001
betas = [0.9, 0.95]
eps = 1e-6
weight_decay = 0.1
clip_norm = 0.5
precision = "fp64"
activation_checkpointing = true
save_every = 2
keep_checkpoints = 1
eval_every = 2
eval_steps = 1
"""


def metrics(*keys):
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    return [{key: line[key] for key in keys if key in line} for line in lines]


def training():
    prepare_two_sources()
    Path("recipe.toml").write_text(TRAINING_RECIPE)
    command("train recipe.toml")
    command("train recipe.toml --set train.steps=4 --set data.batch_size=6")
    command("export run -o exported")
    command("plot run -o curves.svg")
    logits = feedline.load_model("exported", device="cpu")([[5, 6, 1]], [[0, 7]])
    return {
        "metrics": metrics("step", "loss", "lr", "valid_loss"),
        "checkpoints": sorted(os.listdir("run/checkpoints")),
        "logits": logits[0, 1, :4].tolist(),
        "plan": printed_json("plan run"),
        "steps": printed_json("trace run --file web.jsonl --line 30"),
    }


RL_RECIPE = """
[rl]
model = "model"
steps = 3
output_dir = "run"
prompts_per_step = 4
generations = 2
seed = 3
shuffle = true
max_prompt_tokens = 12
long_prompts = "drop"
save_every = 2
keep_checkpoints = 1
eval_every = 0
trl = { max_completion_length = 2, learning_rate = 0.01 }
sources.a = { path = "a.jsonl", weight = 3, reward = "exact", template = "w0 {prompt}" }

[rl.sources.b]
path = "b*.jsonl"
weight = 1
reward = "own.py:reward"
prompt_key = "q"
answer_key = "a"
"""


def reinforcement_learning():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=43, num_hidden_layers=1, eos_token_id=1, **sizes)
    LlamaForCausalLM(config).save_pretrained("model")
    write_tokenizer("model")
    write_rows("a.jsonl", [{"question": text(n, 1), "answer": "w1"} for n in range(12)])
    write_rows("b.jsonl", [{"q": WORDS[n], "a": "w2", "worth": n} for n in range(5)])
    Path("own.py").write_text("def reward(completion, row):\n    return row['worth']\n")
    Path("recipe.toml").write_text(RL_RECIPE)
    return {
        "checkpoint": os.path.relpath(command("rl recipe.toml --set rl.steps=2").strip()),
        "metrics": metrics("step", "prompts/a", "prompts/b", "reward/b"),
        "trace": printed_json("trace run --step 1"),
        "trainer": feedline.MixerGRPOTrainer.__name__,
    }


PARTS = [jobs, datasets, loading, mixing, sampling, training, reinforcement_learning]

if __name__ == "__main__":
    found = {}
    for part in PARTS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            found[part.__name__] = part()
    print(json.dumps(found, indent=1))

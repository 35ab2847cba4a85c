"""A tiny random Llama, and tasks whose answer is one digit."""

import json
import signal
import sys
from pathlib import Path

from feedline.reporting import Reporter
from feedline.tracing import trace
from feedline.tracing.opening import open_for_tracing

SYMBOLS = "0123456789cn+="
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}="
TASKS = {
    "copy": [(f"c{a}", a) for a in range(10)],
    "next": [(f"n{a}", (a + 1) % 10) for a in range(10)],
    "add": [(f"{a}+{b}", a + b) for a in range(5) for b in range(5)],
}


def write_model(folder, chat=True, seed=0):
    import torch
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {token: number for number, token in enumerate(["</s>", "?", *SYMBOLS])}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>")
    tokenizer.pad_token, tokenizer.chat_template = "</s>", CHAT_TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def task_rows(task, row_format="math"):
    if row_format == "math":
        return [{"question": prompt, "answer": str(answer)} for prompt, answer in TASKS[task]]
    return [
        {
            "responses_create_params": {"input": [{"role": "user", "content": prompt}]},
            "expected_answer": str(answer),
        }
        for prompt, answer in TASKS[task]
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def trace_step(run, step):
    return trace.trace_step(open_for_tracing(run, None, Reporter()), step, Reporter())


def steps_with(run, file, line):
    return trace.steps_with(open_for_tracing(run, None, Reporter()), file, line, None, Reporter())


def run_tables(tables):
    """`feedline rl` on a recipe given as a mapping. Gives the last checkpoint's folder."""
    from feedline.cli.progress import TerminalReporter
    from feedline.rl.run import run_recipe
    from feedline.runs.files import open_recipe

    ending = run_recipe(open_recipe(tables), TerminalReporter())
    if ending.interrupted:
        sys.exit(128 + signal.SIGTERM)
    return ending.checkpoint


def run_tables_logged(tables, log):
    """As `run_tables`, with standard error appended to the file `log`."""
    with open(log, "a", buffering=1) as sys.stderr:
        run_tables(tables)

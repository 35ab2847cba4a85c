"""`megatron-preprocess`. Its flags follow argparse's rules, as in the script that it replaces."""

import argparse
from typing import NoReturn

import typer

from feedline.cli import jobs
from feedline.errors import FeedlineError

_EXAMPLE = """Example:
  feedline megatron-preprocess --input web.jsonl --output-prefix data/web --append-eod \\
      --tokenizer-type HuggingFaceTokenizer --tokenizer-model openai-community/gpt2"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FeedlineError(f"megatron-preprocess: {message}")


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f'"{text}" is not a positive 32-bit number')
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="feedline megatron-preprocess",
        description=megatron_preprocess.__doc__,
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--input", required=True, help="a JSONL file, a folder or a glob")
    add("--output-prefix", required=True, help="writes PREFIX_KEY_document.bin and .idx")
    add("--json-keys", nargs="+", default=["text"], help="a dataset for each of these fields")
    add("--append-eod", action="store_true", help="end each document with the end token")
    add("--tokenizer-type", required=True, help="such as HuggingFaceTokenizer or GPT2BPETokenizer")
    add("--tokenizer-model", help="for the Hugging Face, SentencePiece and TikTokenizer types")
    add("--vocab-file", help="for the GPT-2 and BERT types")
    add("--merge-file", help="for GPT2BPETokenizer")
    add("--vocab-size", type=_positive, help="for NullTokenizer and TikTokenizer")
    add("--tiktoken-pattern", choices=["v1", "v2"], help="for TikTokenizer; default: v2")
    add("--tiktoken-num-special-tokens", type=_positive, help="for TikTokenizer; default: 1000")
    add(
        "--tiktoken-special-tokens",
        "--tokenizer-special-tokens",
        nargs="+",
        help="for TikTokenizer: the names of the first ids",
    )
    add("--workers", type=_positive, help="default: the task's cores")
    add("--partitions", type=_positive, default=1, help="deal the lines into this many runs")
    add(
        "--keep-sequential-samples", action="store_true", help="keep the order despite --partitions"
    )
    add("--log-interval", help="accepted; progress is shown by time")
    add("--scratch", help="folder for temporary files")
    add("--overwrite", action="store_true", help="replace an output that is on S3")
    return parser


def megatron_preprocess(context: typer.Context) -> None:
    """Write what Megatron's tools/preprocess_data.py writes, from the same flags."""
    given, unknown = _parser().parse_known_args(context.args)
    if unknown:
        named = [word.split("=")[0] for word in unknown if word.startswith("-")] or unknown
        raise FeedlineError(f"megatron-preprocess does not support {', '.join(named)}.")
    with jobs.executor_of(
        given.workers, scratch=given.scratch, overwrite=given.overwrite
    ) as executor:
        from feedline.corpus.blocks import open_corpus
        from feedline.corpus.records import Advice
        from feedline.preparing.megatron import Flags, plan_keys
        from feedline.preparing.prepare import prepare
        from feedline.tokens.writer import output_prefix

        flags = Flags(
            tokenizer_type=given.tokenizer_type,
            tokenizer_model=given.tokenizer_model,
            vocab_file=given.vocab_file,
            merge_file=given.merge_file,
            vocab_size=given.vocab_size,
            append_eod=given.append_eod,
            round_robin=1 if given.keep_sequential_samples else given.partitions,
            tiktoken_pattern=given.tiktoken_pattern,
            tiktoken_num_special_tokens=given.tiktoken_num_special_tokens,
            tiktoken_special_tokens=given.tiktoken_special_tokens,
        )
        advice = Advice(key_flag="--json-keys", skip_flag="`feedline prepare --on-error skip`")
        inputs = jobs.inputs_of(executor, [given.input])
        for plan in plan_keys(executor, flags, given.json_keys):
            key = plan.tokenizing.key
            prefix = output_prefix(f"{given.output_prefix}_{key}_document")
            manifest = prepare(executor, open_corpus(inputs, key=key, advice=advice), prefix, plan)
            jobs.show_dataset(executor, prefix, manifest)


def register(app: typer.Typer) -> None:
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=settings, add_help_option=False)(megatron_preprocess)

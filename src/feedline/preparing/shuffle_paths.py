"""The names of a shuffle's outputs, and how they can get mixed up with its inputs."""

import glob
import os
from collections.abc import Sequence

from feedline import storage
from feedline.corpus.input_warnings import list_paths, unsharded_path
from feedline.corpus.inputs import Input
from feedline.errors import FeedlineError, warn


def output_paths(output: str, shards: int | None) -> list[str]:
    if not os.path.basename(output) or storage.is_bucket(output):
        raise FeedlineError(f"{output} is a folder. Name an output inside it.")
    stem, suffix = os.path.splitext(output)
    if suffix in (".gz", ".zst", ".bz2", ".xz", ".parquet", ".arrow"):
        raise FeedlineError(f"shuffle writes plain lines, so the name {output} would mislead.")
    if shards is None:
        return [output]
    return [f"{stem}-{number:05d}-of-{shards:05d}{suffix}" for number in range(shards)]


def check_inputs(inputs: Sequence[Input], outputs: list[str]) -> None:
    """One file may be shuffled in place. Among others, an output is most likely an earlier one."""
    targets = set(outputs)
    in_place = len(inputs) == 1 and len(outputs) == 1
    for entry in inputs:
        if entry.is_table:
            raise FeedlineError(
                f"{entry.path} is a table ({entry.kind}), and shuffle moves lines. "
                "`feedline prepare --shuffle` takes tables."
            )
        if not in_place and storage.real_path(entry.path) in targets:
            raise FeedlineError(
                f"{entry.path} is both an input and the output. Name another output."
            )


def warn_of_earlier_outputs(inputs: Sequence[Input], output: str, outputs: list[str]) -> None:
    """Of a shuffle to the same name with other `--shards`, which this one does not replace."""
    stem, suffix = os.path.splitext(os.path.basename(output))
    pattern = f"{glob.escape(stem)}*{glob.escape(suffix)}"
    try:
        neighbours = storage.glob(pattern, base=storage.parent(output))
    except FeedlineError:  # a bucket may allow writing and not listing
        return
    targets = set(outputs)
    earlier = [p for p in neighbours if unsharded_path(p) == output and p not in targets]
    input_paths = {storage.real_path(entry.path) for entry in inputs}
    read_again = [path for path in earlier if path in input_paths]
    if read_again and len(read_again) < len(input_paths):
        warn(
            f"{list_paths(read_again)}: named like the output of an earlier shuffle, and among the "
            "inputs. Their lines may come twice. To avoid that, write to another folder."
        )
    elif left := [path for path in earlier if path not in input_paths]:
        warn(
            f"{list_paths(left)}: named like the output of an earlier shuffle, and not replaced. "
            "Remove them, or a command that reads this folder will get their lines twice."
        )

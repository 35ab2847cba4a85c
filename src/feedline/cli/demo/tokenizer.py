"""The demo's tokenizer, trained on its own text so that nothing is downloaded."""

import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.tokenizing.added_tokens import AddedToken
from feedline.tokenizing.files import CONFIG_NAME, JSON_NAME
from feedline.tokenizing.patterns import spell_bytes

VOCAB_SIZE = 2000


def train_tokenizer(folder: Path, sources: Iterable[Path]) -> None:
    """In a process of its own, because gigatoken's trainer prints notes that cannot be hushed."""
    command = [sys.executable, "-P", "-m", __name__, str(folder), *map(str, sources)]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise FeedlineError(f"The demo's tokenizer could not be trained:\n{ended.stderr.strip()}")


def _train(folder: Path, sources: Iterable[Path]) -> None:
    """Byte-level BPE, as GPT-2's, with T5's names and ids for padding and the end."""
    import gigatoken  # tokenizers 1.x cannot train

    special = {"pad_token": "<pad>", "eos_token": "</s>"}
    lines = (line for path in sources for line in path.read_bytes().splitlines())
    text = "\n".join(json.loads(line)["text"] for line in lines).encode()
    trained, merges = gigatoken.train_bpe(text, VOCAB_SIZE - len(special), special_tokens=[])
    tokens = [*special.values(), *(spell_bytes(trained[rank]) for rank in sorted(trained))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            AddedToken(id=tokens.index(token), content=token, special=True)
            for token in special.values()
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: token_id for token_id, token in enumerate(tokens)},
            "merges": [(spell_bytes(left), spell_bytes(right)) for left, right in merges],
        },
    }
    storage.write_bytes(str(folder / CONFIG_NAME), msgspec.json.encode(special))
    storage.write_bytes(str(folder / JSON_NAME), msgspec.json.encode(tokenizer))


if __name__ == "__main__":
    _train(Path(sys.argv[1]), map(Path, sys.argv[2:]))

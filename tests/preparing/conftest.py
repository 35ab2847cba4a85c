import gzip
from pathlib import Path

import pytest
from support import small_blocks, vocabularies
from support.commands import jsonl, run, sentences
from tokenizers import Tokenizer

from feedline.corpus import blocks
from feedline.order import best_fit


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Blocks are tiny, so that a few kilobytes cross every boundary that a terabyte would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", small_blocks.BLOCK_BYTES)
    monkeypatch.setattr(best_fit, "MAX_GROUP_TOKENS", small_blocks.GROUP_TOKENS)
    return tmp_path


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(vocabularies.gpt())
    return path


@pytest.fixture(scope="session")
def expected():
    """The documents of some texts, by the reference library alone."""
    library = Tokenizer.from_str(vocabularies.gpt())
    end = library.token_to_id("<|endoftext|>")
    return lambda texts: [[[*library.encode(text).ids, end]] for text in texts]


@pytest.fixture
def prepare(tokenizer):
    def prepare(*words, output="out", call=run):
        return call("prepare", "--workers", 1, "-o", output, "--tokenizer", tokenizer, *words)

    return prepare


@pytest.fixture
def corpus(folder):
    """A folder with a plain file of many blocks, a compressed one, an empty one and a short one."""
    Path("corpus").mkdir()
    Path("corpus/a.jsonl").write_bytes(jsonl(sentences(150, 1)) + b"\n" + jsonl(["", "end"])[:-1])
    Path("corpus/b.jsonl.gz").write_bytes(gzip.compress(jsonl(sentences(80, 2))))
    Path("corpus/c.jsonl").write_bytes(b"")
    Path("corpus/d.jsonl").write_bytes(jsonl(sentences(3, 3, longest=900)))
    return "corpus"

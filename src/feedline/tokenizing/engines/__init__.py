"""Engines turn texts into the reference's ids. The fast ones leave it each text in doubt."""

from feedline.tokenizing.engines import byte_level, sentencepiece_bpe, word_cache
from feedline.tokenizing.engines.interface import Engine, FastEngine, UnsupportedError
from feedline.tokenizing.reference import Reference
from feedline.tokenizing.reference.with_sentencepiece import SentencePieceReference
from feedline.tokenizing.reference.with_tiktoken import TiktokenReference
from feedline.tokenizing.reference.with_tokenizers import JsonReference
from feedline.tokenizing.tokenizer_json.spec import steps_of

__all__ = ["Engine", "FastEngine", "choose_engine", "find_fast_engine"]


def choose_engine(reference: Reference, choice: str = "auto") -> Engine:
    """The fastest engine that is exact for this tokenizer, loaded so that workers inherit it."""
    if choice != "auto":
        return Engine(reference)
    try:
        engine = find_fast_engine(reference)
        engine.load()
    except UnsupportedError as reason:
        return Engine(reference, why_slow=str(reason))
    return engine


def find_fast_engine(reference: Reference) -> FastEngine:
    """Raises `UnsupportedError` with the reason if there is none. The engine is not yet loaded."""
    if isinstance(reference, TiktokenReference):
        return byte_level.RankFileBpe(reference)
    if isinstance(reference, SentencePieceReference):
        return sentencepiece_bpe.ModelFileBpe(reference)
    assert isinstance(reference, JsonReference)
    kinds = [step["type"] for step in steps_of(reference.spec.pre_tokenizer)]
    if "ByteLevel" in kinds:
        return byte_level.ByteLevelJsonBpe(reference)
    if reference.spec.model.type == "BPE" and kinds in ([], ["Metaspace"], ["Split"]):
        return sentencepiece_bpe.SentencePieceJsonBpe(reference)
    return word_cache.WordCache(reference)

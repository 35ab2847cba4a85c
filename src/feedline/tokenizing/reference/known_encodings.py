"""What the makers of well-known rank files keep in their code: patterns and special tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

from feedline.tokenizing import patterns


@dataclass(frozen=True, kw_only=True)
class EncodingRules:
    name: str
    pattern: str
    special_tokens: dict[str, int]
    eos: str = "<|endoftext|>"
    bos: str | None = None
    pad: str | None = None
    composes: bool = False  # text is normalized to NFC first
    splits_long_texts: bool = False  # as Meta's code does; see `TiktokenReference.segments`
    # The ranks count from 0 without a gap, and each token is the merge of two earlier ones.
    is_plain_bpe: bool = False


def _numbered(first_id: int, names: Iterable[str]) -> dict[str, int]:
    return {f"<|{name}|>": token_id for token_id, name in enumerate(names, first_id)}


def _reserved(kind: str, start: int, stop: int) -> list[str]:
    return [f"{kind}reserved_special_token_{number}" for number in range(start, stop)]


_LLAMA3_SPECIAL = [
    *("begin_of_text", "end_of_text"),
    *_reserved("", 0, 2),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag", "image"),
    *_reserved("", 2, 246),
]
_LLAMA4_SPECIAL = [
    *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
    *("header_start", "header_end", "eom", "eot", "step"),
    *_reserved("text_post_train_", 0, 6),
    *("python_start", "python_end", "finetune_right_pad"),
    *_reserved("text_post_train_", 8, 69),
    *("image_start", "image_end"),
    *_reserved("vision_", 0, 2),
    *("tile_x_separator", "tile_y_separator"),
    *_reserved("vision_", 2, 6),
    "image",
    *_reserved("vision_", 6, 7),
    "patch",
    *_reserved("vision_", 7, 1048),
    *_reserved("reasoning_", 0, 8),
    *("reasoning_thinking_start", "reasoning_thinking_end"),
    *_reserved("", 0, 904),
]
_QWEN_SPECIAL = ["endoftext", "im_start", "im_end", *(f"extra_{n}" for n in range(205))]

# By the SHA-256 of the file.
KNOWN_ENCODINGS = {
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": EncodingRules(
        name="r50k_base",
        pattern=patterns.GPT2,
        special_tokens={"<|endoftext|>": 50256},
        is_plain_bpe=True,
    ),
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": EncodingRules(
        name="p50k_base",
        pattern=patterns.GPT2,
        special_tokens={"<|endoftext|>": 50256},
    ),
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": EncodingRules(
        name="cl100k_base",
        pattern=patterns.CL100K,
        special_tokens=_numbered(100257, ["endoftext", "fim_prefix", "fim_middle", "fim_suffix"])
        | {"<|endofprompt|>": 100276},
        is_plain_bpe=True,
    ),
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d": EncodingRules(
        name="o200k_base",
        pattern=patterns.O200K,
        special_tokens={"<|endoftext|>": 199999, "<|endofprompt|>": 200018},
        is_plain_bpe=True,
    ),
    "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55": EncodingRules(
        name="Llama 3",
        pattern=patterns.LLAMA3,
        special_tokens=_numbered(128000, _LLAMA3_SPECIAL),
        bos="<|begin_of_text|>",
        eos="<|end_of_text|>",
        pad="<|finetune_right_pad_id|>",
        splits_long_texts=True,
    ),
    "d0bdbaf59b0762c8c807617e2d8ea51420eb1b1de266df2495be755c8e0ed6ed": EncodingRules(
        name="Llama 4",
        pattern=patterns.O200K,
        special_tokens=_numbered(200000, _LLAMA4_SPECIAL),
        bos="<|begin_of_text|>",
        eos="<|end_of_text|>",
        pad="<|finetune_right_pad|>",
        splits_long_texts=True,
        is_plain_bpe=True,
    ),
    "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186": EncodingRules(
        name="Qwen",
        pattern=patterns.QWEN2,
        special_tokens=_numbered(151643, _QWEN_SPECIAL),
        composes=True,
        is_plain_bpe=True,
    ),
}

"""A model's tokenizer, made to give transformers what the model saw: a text, then the end token."""

from collections.abc import Sequence
from typing import Any

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.storage.versioned import write_json
from feedline.tokenizing.added_tokens import AddedToken, as_config
from feedline.tokenizing.files import CONFIG_NAME, JSON_NAME, MODEL_NAME
from feedline.tokenizing.reference import load_tokenizer
from feedline.tokenizing.reference.with_sentencepiece import SentencePieceReference
from feedline.tokenizing.reference.with_tokenizers import JsonReference
from feedline.tokenizing.tokenizer_json.spec import with_added_tokens


def export_tokenizer(
    saved_folder: str, folder: str, *, appended_tokens: Sequence[str], eos_id: int, pad_id: int
) -> None:
    """From a copy that `Reference.save` wrote. The appended tokens take the ids after its last."""
    reference = load_tokenizer(saved_folder)
    if "added_tokens_decoder" not in reference.files.config:  # where `save` lists what it added
        reference = reference.without_declared_tokens()
    appended = [
        AddedToken(id=token_id, content=token, special=True)
        for token_id, token in enumerate(appended_tokens, reference.vocab_size)
    ]
    config: dict[str, Any] = {
        "eos_token": reference.token(eos_id),
        "pad_token": reference.token(pad_id),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(reference, JsonReference):
        storage.write_bytes(storage.join(folder, JSON_NAME), _json(reference, appended, eos_id))
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    elif isinstance(reference, SentencePieceReference):
        storage.write_bytes(storage.join(folder, MODEL_NAME), reference.files.content)
        config["tokenizer_class"] = "SentencePieceBackend"
        config["special_tokens_pattern"] = "eos"
        config["unk_token"] = reference.token(reference.unk_id)
        config["added_tokens_decoder"] = as_config([*reference.declared_tokens, *appended])
    else:
        raise FeedlineError(
            f"The tokenizer in {saved_folder} is a rank file, which cannot be exported with a "
            "model. Load the model with feedline.load_model, or train with its tokenizer.json."
        )
    write_json(storage.join(folder, CONFIG_NAME), config)


def _json(reference: JsonReference, appended: list[AddedToken], eos_id: int) -> bytes:
    def text(name: str) -> dict[str, Any]:
        return {"Sequence": {"id": name, "type_id": 0}}

    end = {"SpecialToken": {"id": "end", "type_id": 0}}
    end_token = {"id": "end", "ids": [eos_id], "tokens": [reference.token(eos_id)]}
    template = {
        "type": "TemplateProcessing",
        "single": [text("A"), end],
        "pair": [text("A"), end, text("B"), end],
        "special_tokens": {"end": end_token},
    }
    spec = with_added_tokens(reference.whole_spec, appended)
    return msgspec.json.encode(msgspec.structs.replace(spec, post_processor=template))

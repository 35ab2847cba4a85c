"""A checkpoint as a folder for transformers. config.json comes last: without it, nothing loads."""

import os
import tempfile
from typing import Any

import torch

from feedline import __version__, storage
from feedline.errors import FeedlineError
from feedline.models.network import Network
from feedline.models.pretrained import CONFIG_FILE, WEIGHTS_FILE
from feedline.models.transformers_form import transformers_name, unexportable_parts, write_config
from feedline.storage.versioned import read_json, write_json
from feedline.tokenizing.files import JSON_NAME, MODEL_NAMES
from feedline.training.checkpoints import TOKENIZER_FOLDER, Checkpoint
from feedline.training.tensor_saving import write_tensors
from feedline.training.weights import find_checkpoint

_MARK_KEY = "feedline_version"  # in config.json; it tells our exports from other models
_SENTENCEPIECE_FILE = MODEL_NAMES[0]
_SETTINGS_FILE = "tokenizer_config.json"
_GENERATION_FILE = "generation_config.json"
_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    JSON_NAME,
    _SENTENCEPIECE_FILE,
    _SETTINGS_FILE,
    _GENERATION_FILE,
)


def export_model(source: str, folder: str) -> Checkpoint:
    """`source` is a run's folder or one checkpoint. An earlier export in `folder` is replaced."""
    checkpoint = find_checkpoint(source)
    if checkpoint is None:
        raise FeedlineError(
            f"{source} is neither a run nor a checkpoint. Give the output_dir of `feedline train`."
        )
    if parts := unexportable_parts(checkpoint.config):
        raise FeedlineError(
            f"transformers' T5 has no form for this model, which has {' and '.join(parts)}. "
            "Load it in Python with feedline.load_model, which can encode and generate."
        )
    _check_target(folder)
    weights = _weights(checkpoint)
    config = write_config(checkpoint.config)
    with tempfile.TemporaryDirectory() as staged:
        _stage_tokenizer(checkpoint, staged)
        ids = {key: value for key, value in config.items() if key.endswith("_token_id")}
        write_json(os.path.join(staged, _GENERATION_FILE), ids)
        write_tensors(storage.join(folder, WEIGHTS_FILE), weights)
        for name in set(_FILES) - {WEIGHTS_FILE}:
            storage.remove(storage.join(folder, name))
        storage.copy_folder(staged, folder)
    write_json(storage.join(folder, CONFIG_FILE), config | {_MARK_KEY: __version__})
    return checkpoint


def _check_target(folder: str) -> None:
    if os.path.isfile(folder):
        raise FeedlineError(f"{folder} is a file. Name a folder for the model.")
    if not any(storage.exists(storage.join(folder, name)) for name in _FILES):
        return
    path = storage.join(folder, CONFIG_FILE)
    config = read_json(path) if storage.exists(path) else None
    if not isinstance(config, dict) or _MARK_KEY not in config:
        raise FeedlineError(
            f"{folder} holds a model or tokenizer that is not a finished export of feedline's. "
            "Choose another folder, or remove that one."
        )


def _weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    config = checkpoint.config
    with torch.device("meta"):
        network = Network(config, range(config.depth))
    return {
        transformers_name(config, name): checkpoint.read(name, parameter.shape).float()
        for name, parameter in network.named_parameters()
    }


def _stage_tokenizer(checkpoint: Checkpoint, staged: str) -> None:
    """The data's tokenizer, made to give what the model was trained on: a text, then the end."""
    storage.copy_folder(storage.join(checkpoint.folder, TOKENIZER_FOLDER), staged)
    json_path = os.path.join(staged, JSON_NAME)
    sentencepiece_path = os.path.join(staged, _SENTENCEPIECE_FILE)
    if os.path.exists(json_path):
        settings = _extend_tokenizers(json_path, checkpoint)
    elif os.path.exists(sentencepiece_path):
        settings = _extend_sentencepiece(sentencepiece_path, checkpoint)
    else:
        raise FeedlineError(f"{checkpoint.folder} is damaged: it has no tokenizer.")
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    settings["clean_up_tokenization_spaces"] = False
    write_json(os.path.join(staged, _SETTINGS_FILE), settings)


def _extend_tokenizers(path: str, checkpoint: Checkpoint) -> dict[str, Any]:
    from tokenizers import Tokenizer, processors

    config = checkpoint.config
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(checkpoint.manifest.appended_tokens)
    end = tokenizer.id_to_token(config.eos_id)
    # An alias, since a template cannot spell every token.
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A end",
        pair="$A end $B end",
        special_tokens=[{"id": "end", "ids": [config.eos_id], "tokens": [end]}],
    )
    tokenizer.save(path)
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "pad_token": tokenizer.id_to_token(config.pad_id),
    }


def _extend_sentencepiece(path: str, checkpoint: Checkpoint) -> dict[str, Any]:
    from sentencepiece import SentencePieceProcessor

    config = checkpoint.config
    model = SentencePieceProcessor(model_file=path)
    appended = enumerate(checkpoint.manifest.appended_tokens, model.get_piece_size())
    return {
        "tokenizer_class": "SentencePieceBackend",
        "special_tokens_pattern": "eos",
        "eos_token": model.id_to_piece(config.eos_id),
        "pad_token": model.id_to_piece(config.pad_id),
        "unk_token": model.id_to_piece(model.unk_id()),
        "added_tokens_decoder": {
            str(number): {"content": token, "special": True, "normalized": False}
            for number, token in appended
        },
    }

"""A checkpoint as a folder for transformers. config.json comes last: without it, nothing loads."""

import os
import tempfile

import torch

from feedline import __version__, storage
from feedline.errors import FeedlineError
from feedline.models.network import Network
from feedline.models.pretrained import CONFIG_FILE, WEIGHTS_FILE
from feedline.models.transformers_form import transformers_name, unexportable_parts, write_config
from feedline.storage.versioned import read_json, write_json
from feedline.tokenizing.exporting import export_tokenizer
from feedline.tokenizing.files import CONFIG_NAME, JSON_NAME, MODEL_NAME
from feedline.training.checkpoints import TOKENIZER_FOLDER, Checkpoint
from feedline.training.tensor_saving import write_tensors
from feedline.training.weights import find_checkpoint

_MARK_KEY = "feedline_version"  # in config.json; it tells our exports from other models
_GENERATION_FILE = "generation_config.json"
_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    JSON_NAME,
    MODEL_NAME,
    CONFIG_NAME,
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
    saved_folder = storage.join(checkpoint.folder, TOKENIZER_FOLDER)
    if not storage.is_folder(saved_folder):
        raise FeedlineError(f"{checkpoint.folder} is damaged: it has no tokenizer.")
    export_tokenizer(
        saved_folder,
        staged,
        appended_tokens=checkpoint.manifest.appended_tokens,
        eos_id=checkpoint.config.eos_id,
        pad_id=checkpoint.config.pad_id,
    )

"""TRL's settings for a recipe: ours, the user's, and those of the user's that we refuse."""

import dataclasses
from typing import Any

import msgspec
import torch
from trl.trainer.grpo_config import GRPOConfig

from feedline.errors import FeedlineError, suggestion
from feedline.recipe.rl import RlTable

_LARGEST_DEFAULT_MICROBATCH = 8
_TYPES = {field.name: field.type for field in dataclasses.fields(GRPOConfig) if field.init}
_CHECKED_TYPES = (bool, int, float, bool | None, int | None, float | None)
# transformers 5.23 renamed it.
_CHECKPOINTING_KEY = next(
    key for key in ("activation_checkpointing", "gradient_checkpointing") if key in _TYPES
)

_REFUSED_KEYS_BY_REASON = {
    "Set rl.output_dir instead": ["output_dir"],
    "Set rl.steps instead": ["max_steps", "num_train_epochs"],
    "Set rl.generations instead": ["num_generations"],
    "Set rl.seed instead": ["seed", "data_seed"],
    "Set rl.save_every and rl.keep_checkpoints instead, which save only between steps": [
        "save_strategy",
        "save_steps",
        "save_total_limit",
        "enable_jit_checkpoint",
    ],
    "Set rl.eval_every and a source's valid_path instead": [
        "eval_strategy",
        "eval_steps",
        "eval_delay",
        "eval_on_start",
        "do_eval",
    ],
    "Every step is logged, so that each has its own counts and rewards": [
        "logging_strategy",
        "logging_steps",
        "logging_first_step",
    ],
    "One step holds rl.prompts_per_step whole groups, which fixes it. To save memory, lower "
    "per_device_train_batch_size": [
        "generation_batch_size",
        "steps_per_generation",
        "gradient_accumulation_steps",
        "auto_find_batch_size",
    ],
    "The mixer decides the order, and reading ahead would hide a step's rewards from it": [
        "shuffle_dataset",
        "train_sampling_strategy",
        "ignore_data_skip",
        "remove_unused_columns",
        "dataloader_num_workers",
        "dataloader_prefetch_factor",
        "dataloader_persistent_workers",
        "dataloader_drop_last",
    ],
    "A run resumes by itself from the last checkpoint in rl.output_dir": [
        "resume_from_checkpoint",
        "restore_callback_states_from_checkpoint",
    ],
    "Without the optimizer's state, a run cannot resume exactly": ["save_only_model"],
    "TRL does not save the moving reference model, so a run could not resume exactly": [
        "sync_ref_model"
    ],
    "The last checkpoint must hold the last step's model": [
        "load_best_model_at_end",
        "metric_for_best_model",
    ],
    "Each source has one reward. Scale it in a function of your own": ["reward_weights"],
}
_REFUSED = {key: reason for reason, keys in _REFUSED_KEYS_BY_REASON.items() for key in keys}
_GENERATION_KEYS = {
    "num_return_sequences": "rl.generations",
    "max_new_tokens": "rl.trl.max_completion_length",
}


def check_settings(table: RlTable, place: str) -> None:
    for key in table.trl:
        if key in _REFUSED:
            raise FeedlineError(f"{place}: rl.trl.{key} cannot be set. {_REFUSED[key]}.")
        if key == "max_prompt_length":
            raise FeedlineError(f"{place}: TRL has no {key}. Set rl.max_prompt_tokens instead.")
        if key == "generation_kwargs" and isinstance(table.trl[key], dict):
            for name in table.trl[key].keys() & _GENERATION_KEYS.keys():
                raise FeedlineError(
                    f"{place}: rl.trl.{key}.{name} cannot be set. "
                    f"Set {_GENERATION_KEYS[name]} instead."
                )
        if key not in _TYPES:
            raise FeedlineError(
                f'{place}: unknown key "{key}" in [rl.trl]. '
                + suggestion(key, _TYPES.keys() - _REFUSED.keys())
            )


def grpo_config(table: RlTable, place: str, folder: str, world_size: int) -> GRPOConfig:
    """Logging, validating and saving are off here: `RunCallback` asks for them, step by step."""
    rank_completions, microbatch = _batch_sizes(table, place, world_size)
    on_cpu = table.trl.get("use_cpu", not torch.accelerator.is_available())
    defaults: dict[str, Any] = {
        "lr_scheduler_type": "constant_with_warmup",  # so that `steps` can grow on resume
        "num_generations_eval": 1,
        "per_device_eval_batch_size": rank_completions,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if on_cpu:
        defaults |= {"use_cpu": True, "bf16": False, "ddp_find_unused_parameters": False}
        if "gradient_checkpointing" not in table.trl:
            defaults[_CHECKPOINTING_KEY] = False
    users = {key: _check_type(key, value, place) for key, value in table.trl.items()}
    ours: dict[str, Any] = {
        "output_dir": folder,
        "max_steps": table.steps * table.iterations,
        "num_generations": table.generations,
        "seed": table.seed,
        "per_device_train_batch_size": microbatch,
        "gradient_accumulation_steps": rank_completions // microbatch,
        "logging_strategy": "no",
        "save_strategy": "no",
    }
    try:
        return GRPOConfig(**defaults | users | ours)
    except (ValueError, TypeError, ImportError) as error:
        raise FeedlineError(f"{place}: TRL refuses [rl.trl]: {error}") from None


def _check_type(key: str, value: Any, place: str) -> Any:
    """TRL checks no types: it would take "false" for true, and fail on a temperature of 2."""
    if _TYPES[key] not in _CHECKED_TYPES:
        return value
    try:
        return msgspec.convert(value, _TYPES[key])
    except msgspec.ValidationError as error:
        raise FeedlineError(f"{place}: rl.trl.{key} is {value!r:.80}: {error}.") from None


def _batch_sizes(table: RlTable, place: str, world_size: int) -> tuple[int, int]:
    """How many completions a rank has in a step, and in one forward pass."""
    rank_completions, left_over = divmod(table.prompts_per_step * table.generations, world_size)
    if left_over:
        raise FeedlineError(
            f"{place}: {table.prompts_per_step} prompts x {table.generations} generations cannot "
            f"be split evenly among {world_size} ranks. Change one of the three."
        )
    fitting = max(n for n in range(1, _LARGEST_DEFAULT_MICROBATCH + 1) if rank_completions % n == 0)
    microbatch = table.trl.get("per_device_train_batch_size", fitting)
    if rank_completions % microbatch:
        raise FeedlineError(
            f"{place}: rl.trl.per_device_train_batch_size is {microbatch}, which does not divide "
            f"the {rank_completions} completions that a rank has in a step. {fitting} would."
        )
    return rank_completions, microbatch

"""`feedline rl`: from a recipe to a trained model. Rows and settings are checked before step 0."""

import os
from collections.abc import Mapping
from contextlib import ExitStack

from feedline import storage
from feedline.errors import FeedlineError
from feedline.mixing.mixer import Mixer
from feedline.ranks import Launch, find_launch
from feedline.ranks.signals import on_sigterm
from feedline.ranks.world import World, join_world
from feedline.recipe.reading import Recipe
from feedline.recipe.rl import RlTable
from feedline.reporting import Reporter
from feedline.rl import checkpoints
from feedline.rl.callback import RunCallback
from feedline.rl.mix import recipe_mixer
from feedline.rl.model import PromptFormat, find_model
from feedline.rl.origins import ROWS_FILE, Origins, read_origins, write_origins
from feedline.rl.prompts import Prompts, describe_too_long, read_prompts
from feedline.rl.recipe_trainer import build_trainer, quieten_libraries
from feedline.rl.scoring import Scorer
from feedline.rl.settings import check_settings, grpo_config
from feedline.runs.ending import Ending
from feedline.runs.files import STATE_FILE
from feedline.runs.folder import (
    RunFolder,
    RunWriter,
    check_same_checkpoint,
    open_run,
    start_writing,
)
from feedline.storage.local_folders import local_copy, working_folder
from feedline.storage.versioned import read_json

_MEMORY_ADVICE = (
    "The model or a batch does not fit in memory. Lower per_device_train_batch_size or "
    "max_completion_length in [rl.trl], or start more ranks."
)


def run_recipe(recipe: Recipe, reporter: Reporter) -> Ending:
    """Train or resume, as one of the launcher's ranks if there is a launcher."""
    table = recipe.table("rl", RlTable)
    check_settings(table, recipe.name)
    quieten_libraries()
    launch = find_launch()
    use_gpu = not table.trl.get("use_cpu")
    with (
        join_world(launch, reporter, memory_advice=_MEMORY_ADVICE, use_gpu=use_gpu) as world,
        ExitStack() as resources,
    ):
        if launch:
            _describe_launch_to_accelerate(launch, world)
        scorer = Scorer(recipe, table, resources, reporter)  # each rank tells of its own failures
        rank_zero_reporter = reporter if world.rank == 0 else Reporter()
        return _train(recipe, table, world, scorer, rank_zero_reporter, resources)


def _train(
    recipe: Recipe,
    table: RlTable,
    world: World,
    scorer: Scorer,
    reporter: Reporter,
    resources: ExitStack,
) -> Ending:
    folder = open_run(recipe, "rl", own_names=(ROWS_FILE, checkpoints.SAVING_FOLDER))
    steps_done = _check_resumable(folder, table)
    if world.rank == 0 and steps_done < table.steps:
        storage.check_writable(folder.path)
    trl_folder = resources.enter_context(working_folder(folder.path))
    config = grpo_config(table, recipe.name, trl_folder.local, world.size)
    model = find_model(recipe, table.model, resources)
    prompt_format = PromptFormat(model, table)
    sources, valid_sources = _read_sources(recipe, table, prompt_format, reporter)
    origins = _origins_of_all_sources(folder, sources)
    mixer = recipe_mixer(recipe, table, sources, run_code=True)
    if steps_done >= table.steps:
        reporter.say(f"{steps_done} steps are done already. Raise rl.steps to go on.")
        return Ending(steps_done, folder.latest_checkpoint, interrupted=False)

    local_checkpoint = None
    if folder.latest_checkpoint:
        local_checkpoint = _fetch_checkpoint(folder.latest_checkpoint, mixer, resources)
        reporter.say(f"Resuming at step {steps_done} from {folder.latest_checkpoint}.")
    trainer = build_trainer(
        place=recipe.name,
        model=model,
        tokenizer=prompt_format.tokenizer,
        scorer=scorer,
        config=config,
        mixer=mixer,
        valid_sources=valid_sources,
    )
    writer = _start_writing(folder, origins, mixer, world, resources)
    callback = RunCallback(
        folder=folder,
        trl_folder=trl_folder,
        writer=writer,
        mixer=mixer,
        world=world,
        reporter=reporter,
        validates=bool(valid_sources),
    )
    resources.callback(callback.finish)
    trainer.add_callback(callback)
    with on_sigterm(callback.ask_to_stop):
        trainer.train(local_checkpoint)

    steps_done = callback.saved_steps
    if callback.interrupted:
        reporter.say(f"Stopped after {steps_done} steps. Run the same command again to resume.")
    elif steps_done < table.steps:
        reporter.say(f"max_epochs ended the run after {steps_done} steps.")
    return Ending(steps_done, callback.latest_checkpoint, callback.interrupted)


def _describe_launch_to_accelerate(launch: Launch, world: World) -> None:
    """Accelerate reads torchrun's variables, whichever launcher started the ranks."""
    # It takes LOCAL_RANK for the GPU's number, which is 0 where each task sees only its own GPU.
    local_rank = world.device.index if world.device.type == "cuda" else launch.local_rank
    os.environ.update(
        RANK=str(launch.rank),
        WORLD_SIZE=str(launch.world_size),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(launch.local_size),
        MASTER_ADDR=launch.address or "",
        MASTER_PORT=str(launch.port),
    )


def _check_resumable(folder: RunFolder, table: RlTable) -> int:
    """The steps that the latest checkpoint has done, if the recipe may go on from it."""
    if folder.latest_checkpoint is None:
        return 0
    manifest = checkpoints.read_manifest(folder.latest_checkpoint)
    checkpoints.check_fixed_settings(folder.latest_checkpoint, manifest, table, folder.recipe.name)
    return manifest.steps


def _read_sources(
    recipe: Recipe, table: RlTable, prompt_format: PromptFormat, reporter: Reporter
) -> tuple[dict[str, Prompts], dict[str, Prompts]]:
    """The rows for training, and those for validation."""
    training: dict[str, Prompts] = {}
    validation: dict[str, Prompts] = {}
    for name, source in table.sources.items():
        for split, paths in ((training, source.path), (validation, source.valid_path)):
            if not paths:
                continue
            split[name] = read_prompts(recipe, name, source, paths, prompt_format)
            if split[name].too_long:
                reporter.say(f"{describe_too_long(name, split[name], prompt_format)} Dropped.")
    return training, validation


def _origins_of_all_sources(
    folder: RunFolder, sources: Mapping[str, Prompts]
) -> dict[str, Origins]:
    """Those that have left the recipe are kept for `trace`. The others must have the same rows."""
    origins = read_origins(folder.path) if folder.latest_checkpoint else {}
    for name, prompts in sources.items():
        before = origins.get(name)
        if before and before.fingerprint != prompts.origins.fingerprint:
            raise FeedlineError(
                f'Source "{name}" has other rows than when {folder.latest_checkpoint} was saved '
                f"({len(prompts):,} now, {before.samples:,} then), so its cursor would point at "
                "the wrong ones. Restore its files and the limit on a prompt's length, or "
                "give it a new name to start it afresh."
            )
        origins[name] = prompts.origins
    return origins


def _fetch_checkpoint(checkpoint: str, mixer: Mixer, resources: ExitStack) -> str:
    """A local copy of the checkpoint, whose data state `mixer` has taken."""
    checkpoints.check_tensor_files(checkpoint)
    mixer.load_state_dict(read_json(storage.join(checkpoint, STATE_FILE)))
    return resources.enter_context(local_copy(checkpoint))


def _start_writing(
    folder: RunFolder, origins: dict[str, Origins], mixer: Mixer, world: World, resources: ExitStack
) -> RunWriter | None:
    """Rank 0 gets the writer, and holds the folder's lock until `resources` closes."""
    check_same_checkpoint(folder, world.rank, world.from_rank_zero(folder.latest_checkpoint))
    world.barrier()  # all ranks have read what is now replaced
    if world.rank != 0:
        return None
    writer = resources.enter_context(start_writing(folder, mixer.step, mixer.state_dict()))
    write_origins(folder.path, origins)
    return writer

"""All that can be settled from a recipe before a rank starts. Needs no torch."""

from dataclasses import dataclass

from msgspec.structs import asdict, replace

from feedline import storage
from feedline.errors import FeedlineError, printable
from feedline.loading.loader import Loader
from feedline.loading.objectives import Causal
from feedline.loading.span_corruption import sentinel
from feedline.loading.vocabulary import Vocabulary
from feedline.models.config import Side, T5Config
from feedline.models.pretrained import Pretrained
from feedline.recipe.data import DataTable
from feedline.recipe.reading import Recipe
from feedline.recipe.training import ModelTable, ParallelTable, SideTable, TrainTable
from feedline.runs.files import METRICS_FILE, RUN_FILE, read_run
from feedline.tokenizing.reference import load_tokenizer
from feedline.training.checkpoints import Checkpoint, complete_checkpoints, unfinished_checkpoints
from feedline.training.layout import Layout, Shapes, plan_layout
from feedline.training.weights import open_weights

# Plain words: one tokenizer's forms (SentencePiece, tokenizer.json) may differ on odd characters.
_PROBE = "The quick brown fox paid 1234 dollars for a wonderful house, and then left."


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    train: TrainTable
    folder: str
    config: T5Config
    layout: Layout
    shapes: Shapes
    seed: int
    pretrained: str | None
    resume_from: str | None


@dataclass(frozen=True)
class Ending:
    steps: int  # done so far
    checkpoint: str | None  # the latest; None if the data held no step at all
    interrupted: bool  # by SIGTERM


def plan_job(recipe: Recipe, launched: int | None) -> Job:
    """`launched` is the number of ranks that a launcher has started, if one has."""
    data, model = recipe.table("data", DataTable), recipe.table("model", ModelTable)
    parallel, train = recipe.table("parallel", ParallelTable), recipe.table("train", TrainTable)
    folder = storage.as_path(recipe.resolve(train.output_dir))
    latest = _latest_checkpoint(folder, model.pretrained)
    with Loader(recipe, rank=0, world_size=1) as loader:
        vocabulary, target_length = model_inputs(loader)
        shapes = Shapes(data.batch_size, data.seq_length, target_length)
        pretrained = _locate(recipe, model.pretrained)
        if pretrained is None:
            config = _new_config(model, vocabulary, shapes)
        else:
            config = _pretrained_config(recipe, model, pretrained, vocabulary, latest)
        _check_lengths(config, shapes)
        if latest:
            _check_same_model(config, latest)
            loader.load_state_dict(latest.manifest.data_state)
    layout = plan_layout(parallel, config, shapes, launched)
    seed = data.seed if train.seed is None else train.seed
    resume_from = latest.folder if latest else None
    return Job(recipe, train, folder, config, layout, shapes, seed, pretrained, resume_from)


def model_inputs(loader: Loader) -> tuple[Vocabulary, int]:
    """The vocabulary and the target length of an encoder-decoder objective."""
    objective = loader._objective
    if isinstance(objective, Causal):
        raise FeedlineError(
            "`feedline train` trains a T5, and the objective is causal. "
            'Set objective = "span_corruption" or "seq2seq" in [data].'
        )
    return objective.vocabulary, objective.target_length


def _latest_checkpoint(folder: str, pretrained: str | None) -> Checkpoint | None:
    if (run := read_run(folder)) and run.kind != "train":
        raise FeedlineError(
            f"{folder} holds a run of `feedline {run.kind}`. Choose another output_dir."
        )
    if run is None:
        _check_nothing_to_lose(folder)
    if not (folders := complete_checkpoints(folder)):
        return None
    if run:
        before = Recipe(folder, run.folder, run.tables).table("model", ModelTable).pretrained
        if before != pretrained:
            origin = f'pretrained = "{printable(before)}"' if before else "no pretrained model"
            raise FeedlineError(
                f"{folder} holds a run that started from {origin}, and would resume with that "
                "run's weights. Undo the change, or start a new run in another output_dir."
            )
    return Checkpoint(folders[-1])


def _check_nothing_to_lose(folder: str) -> None:
    """A run clears away what it takes for its own leftovers, and other programs use these names."""
    metrics = storage.join(folder, METRICS_FILE)
    if found := unfinished_checkpoints(folder) + [metrics] * storage.exists(metrics):
        raise FeedlineError(
            f"{folder} is not a run of feedline's (no {RUN_FILE}), and training there would "
            f"destroy {found[0]}. Choose another output_dir, or move that away."
        )


def _locate(recipe: Recipe, pretrained: str | None) -> str | None:
    """A folder if there is one of that name, and else a name on the Hub."""
    if pretrained is None:
        return None
    path = storage.as_path(recipe.resolve(pretrained))
    return path if storage.is_folder(path) else pretrained


def _new_config(model: ModelTable, vocabulary: Vocabulary, shapes: Shapes) -> T5Config:
    if model.vocab_size and model.vocab_size < vocabulary.size:
        raise FeedlineError(
            f"[model]: vocab_size is {model.vocab_size:,}, and the data needs "
            f"{vocabulary.size:,}. Raise it, or leave it out."
        )
    return T5Config(
        vocab_size=model.vocab_size or vocabulary.size,
        d_model=model.d_model,
        d_ff=model.d_ff or 4 * model.d_model,
        heads=model.heads,
        d_head=model.d_head or model.d_model // model.heads,
        encoder=_side(model.encoder, shapes.seq_length),
        decoder=_side(model.decoder, shapes.target_length),
        activation=model.activation,
        tied_head=model.tied_head,
        scaled_head=model.tied_head,
        buckets=model.buckets,
        max_distance=model.max_distance,
        cross_attention_bias=model.cross_attention_bias,
        dropout=model.dropout or 0.0,
        pad_id=vocabulary.pad_id,
        eos_id=vocabulary.eos_id,
    )


def _side(table: SideTable, length: int) -> Side:
    learned = table.positions == "learned_absolute"
    return Side(table.layers, table.positions, (table.max_length or length) if learned else None)


def _pretrained_config(
    recipe: Recipe,
    model: ModelTable,
    source: str,
    vocabulary: Vocabulary,
    latest: Checkpoint | None,
) -> T5Config:
    if extra := sorted(set(recipe.tables["model"]) - {"pretrained", "dropout"}):
        raise FeedlineError(
            f"{recipe.name}: a pretrained model brings its own shape. "
            f"Remove from [model]: {', '.join(extra)}."
        )
    try:
        weights = open_weights(source)
    except FeedlineError:
        if latest is None:
            raise
        weights = latest  # the source may be a checkpoint that its run has since removed
    config = weights.config
    advice = "Use the model's own tokenizer for the data."
    if vocabulary.size > config.vocab_size:
        raise FeedlineError(
            f"The data's tokenizer has {vocabulary.size:,} ids (appended sentinels included), and "
            f"{printable(source)} has room for {config.vocab_size:,}. {advice}"
        )
    if (vocabulary.pad_id, vocabulary.eos_id) != (config.pad_id, config.eos_id):
        raise FeedlineError(
            f"The data's targets start with id {vocabulary.pad_id} and end with "
            f"{vocabulary.eos_id}; those of {printable(source)} with {config.pad_id} and "
            f"{config.eos_id}. {advice}"
        )
    if difference := _tokenizer_difference(weights, vocabulary):
        raise FeedlineError(
            f"The data's tokenizer gives other ids than that of {printable(source)}: {difference}. "
            f"{advice} To change tokenizers on purpose, train from a copy of the model without "
            "its own."
        )
    return config if model.dropout is None else replace(config, dropout=model.dropout)


def _tokenizer_difference(weights: Checkpoint | Pretrained, vocabulary: Vocabulary) -> str | None:
    if (location := weights.find_tokenizer()) is None:
        return None
    own = load_tokenizer(location)
    if own.encode([_PROBE]) != vocabulary.tokenizer.encode([_PROBE]):
        return "they encode plain English differently"
    # No text shows this: T5 numbers its sentinels downwards, and appended ones go upwards.
    names = weights.manifest.appended_tokens if isinstance(weights, Checkpoint) else []
    appended = {name: number for number, name in enumerate(names, own.vocab_size)}
    for number, ours in enumerate(vocabulary.sentinels):
        name = sentinel(number)
        if (theirs := appended.get(name, own.token_id(name))) not in (None, ours):
            return f"{name} is id {ours:,} in the data and {theirs:,} in the model"
    return None


def _check_lengths(config: T5Config, shapes: Shapes) -> None:
    for name, side, length in (
        ("encoder", config.encoder, shapes.seq_length),
        ("decoder", config.decoder, shapes.target_length),
    ):
        if side.max_length and side.max_length < length:
            raise FeedlineError(
                f"The {name} has {side.max_length} learned positions, and the data's rows have "
                f"{length} tokens. Shorten the rows, or raise max_length in a new model."
            )


def _check_same_model(config: T5Config, checkpoint: Checkpoint) -> None:
    before, now = asdict(replace(checkpoint.config, dropout=config.dropout)), asdict(config)
    if changes := [f"{k} was {before[k]} and is {now[k]}" for k in now if before[k] != now[k]]:
        raise FeedlineError(
            f"{checkpoint.folder} holds another model than the recipe's: {'; '.join(changes)}. "
            "Undo the change, or start a new run in another output_dir."
        )

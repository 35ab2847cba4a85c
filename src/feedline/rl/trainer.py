"""TRL's GRPO trainer, fed by a `Mixer`.

Every rank holds the same mixer and sees the whole step, then keeps its own slice of the
completions. TRL gathers the rewards in that same order, so every rank gives the same feedback and
the mixers never drift apart. The mixer is asked for a step only once the step before has its
rewards, which is why nothing may read ahead here.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from feedline.errors import FeedlineError, require_extra
from feedline.mixing.mixer import Dataset as Rows
from feedline.mixing.mixer import Mixer
from feedline.rl.tally import Tally
from feedline.runs.files import STATE_FILE, write_data_state
from feedline.storage.versioned import read_json

try:
    import torch
    from datasets import Dataset
    from transformers.trainer_utils import get_last_checkpoint
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer
except ImportError:
    require_extra("rl", "MixerGRPOTrainer")
    raise

Row = dict[str, Any]


class MixerGRPOTrainer(GRPOTrainer):
    """`GRPOTrainer` with `mixer` in place of `train_dataset`; other arguments are TRL's own.

    The mixer's items are rows as TRL takes them, and it has `rank=0, world_size=1` on every rank.
    Reward functions also get `mixer_source`, the name of each row's source. `valid_sources` maps
    names to rows, and takes the place of `eval_dataset`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *,
        mixer: Mixer,
        valid_sources: Mapping[str, Rows] | None = None,
        **kwargs: Any,
    ) -> None:
        if args is None or args.max_steps <= 0:
            raise FeedlineError("A mixer has no last epoch. Pass args=GRPOConfig(max_steps=...).")
        if kwargs.pop("train_dataset", None) is not None:
            raise FeedlineError("The mixer takes the place of train_dataset. Leave that out.")
        if valid_sources and kwargs.get("eval_dataset") is not None:
            raise FeedlineError("valid_sources takes the place of eval_dataset. Give one of them.")
        _check_batches(mixer, args)
        _check_checkpoints(args)
        self._mixer = mixer
        self._valid_sources = dict(sorted((valid_sources or {}).items()))
        self._step_sources: list[str] = []  # of each completion of the step, on all ranks
        self._tally = Tally()  # of the steps since the last log
        self._latest_rewards: list[float] = []
        first_rows = _first_rows([*mixer._datasets.items(), *self._valid_sources.items()])
        self._blank_row = dict.fromkeys(key for row in first_rows for key in row)
        # TRL looks at one prompt to learn whether they are conversations.
        placeholder = Dataset.from_list([{"prompt": first_rows[0]["prompt"]}])
        if self._valid_sources:
            kwargs["eval_dataset"] = placeholder
        args.ignore_data_skip = True
        super().__init__(model, reward_funcs, args, train_dataset=placeholder, **kwargs)

    def get_train_dataloader(self) -> Any:
        return _UnsizedBatches(self._training_batches)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            folder = str(self.args.output_dir)
            checkpoint = get_last_checkpoint(folder) if os.path.isdir(folder) else None
            if checkpoint is None:
                raise FeedlineError(f"{folder} has no checkpoint to resume from.")
        if checkpoint:
            checkpoint = os.fspath(checkpoint)
            self._load_mixer(checkpoint)
        return super().train(checkpoint or None, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Score each row of `valid_sources`, leaving training's random numbers untouched."""
        if eval_dataset is not None or not self._valid_sources:
            return super().evaluate(eval_dataset, *args, **kwargs)
        tally = Tally()
        device = self.accelerator.device
        self._model.eval()
        with torch.random.fork_rng([] if device.type == "cpu" else [device]), torch.no_grad():
            torch.manual_seed(self.args.seed + self.accelerator.process_index)
            for sources, rows in self._validation_batches():
                self._prepare_inputs(rows)
                tally.add(sources, self._latest_rewards[: len(sources)])
        metrics = _prefixed("valid_reward", tally.means()) | _prefixed(
            "valid_failed", tally.failures()
        )
        aliases = {f"eval_{key}": value for key, value in metrics.items()}
        self.log(metrics)
        metrics |= aliases  # the names under which `metric_for_best_model` is looked up
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._tally.completions and self._model.training:
            tally = self._tally
            self._tally = Tally()
            logs.update(_prefixed("reward", tally.means()))
            drawn = self._mixer.drawn
            failures = tally.failures()
            for name, size in self._mixer.sizes.items():
                logs[f"prompts/{name}"] = tally.completions[name] // self._generations
                logs[f"epochs/{name}"] = drawn[name] / size
                logs[f"failed/{name}"] = failures.get(name, 0)
        super().log(logs, start_time)

    @property
    def _model(self) -> torch.nn.Module:
        assert self.model is not None
        return self.model

    @property
    def _generations(self) -> int:
        return int(self.num_generations or 0)

    def _training_batches(self) -> Iterator[list[Row]]:
        while self.state.global_step < self.args.max_steps:
            if not (draws := next(self._mixer, None)):
                return
            rows = [(draw.source, draw.item) for draw in draws]
            self._step_sources, local = self._share_out(rows, self._generations)
            yield from itertools.repeat(local, _passes_per_step(self.args))

    def _validation_batches(self) -> Iterator[tuple[list[str], list[Row]]]:
        """Each batch's sources, without those that pad the last, and this rank's rows."""
        generations = int(self.num_generations_eval or 0)
        size, left_over = divmod(self.args.eval_batch_size * self.args.world_size, generations)
        if left_over:
            raise FeedlineError(
                f"per_device_eval_batch_size x ranks must be a multiple of the {generations} "
                "generations of a prompt. Change it, or num_generations_eval."
            )
        sources = self._valid_sources.items()
        rows = ((name, source[i]) for name, source in sources for i in range(len(source)))
        while batch := list(itertools.islice(rows, size)):
            padding = -len(batch) % self.args.world_size
            names, local = self._share_out(batch + batch[-1:] * padding, generations)
            yield names[: len(batch) * generations], local

    def _share_out(
        self, rows: list[tuple[str, Row]], generations: int
    ) -> tuple[list[str], list[Row]]:
        """The source of every completion, and the rows of this rank's completions."""
        # TRL takes the keys from a batch's first row, and looks for them in all.
        blank = self._blank_row | dict.fromkeys(key for _, row in rows for key in row)
        repeated = [pair for pair in rows for _ in range(generations)]
        share = len(repeated) // self.args.world_size
        start = self.args.process_index * share
        local = [
            {**blank, **row, "mixer_source": name} for name, row in repeated[start : start + share]
        ]
        return [name for name, _ in repeated], local

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        rewards: torch.Tensor = super()._calculate_rewards(*args, **kwargs)  # (completions, funcs)
        totals = (rewards * self.reward_weights.to(rewards.device)).nansum(dim=1)
        self._latest_rewards = totals.masked_fill(rewards.isnan().all(dim=1), torch.nan).tolist()
        if self._model.training:
            self._feed_back()
        return rewards

    def _feed_back(self) -> None:
        self._tally.add(self._step_sources, self._latest_rewards)
        this_step = Tally()
        this_step.add(self._step_sources, self._latest_rewards)
        self._mixer.feedback(this_step.means())

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:
            folder = f"{self._get_output_dir(trial)}/checkpoint-{self.state.global_step}"
            write_data_state(folder, self._mixer.state_dict())
        super()._save_checkpoint(model, trial)  # type: ignore[no-untyped-call]

    def _load_mixer(self, checkpoint: str) -> None:
        path = os.path.join(checkpoint, STATE_FILE)
        if not os.path.isfile(path):
            raise FeedlineError(
                f"{checkpoint} has no {STATE_FILE}, so MixerGRPOTrainer did not write it. "
                "To start a new run from its weights, pass it as the model."
            )
        step = read_json(os.path.join(checkpoint, "trainer_state.json"))["global_step"]
        if step % _updates_per_step(self.args):
            raise FeedlineError(
                f"{checkpoint} was saved before its completions were used up, and TRL does not "
                f"save those. Resume from a step that {_updates_per_step(self.args)} divides."
            )
        self._mixer.load_state_dict(read_json(path))


class _UnsizedBatches:
    """Has no length and is no DataLoader, so the Trainer neither shards it nor reads ahead."""

    def __init__(self, start: Callable[[], Iterator[list[Row]]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[list[Row]]:
        return self._start()


def _passes_per_step(args: Any) -> int:
    """How many forward passes use the completions of one step of the mixer."""
    return int(args.steps_per_generation * args.num_iterations)


def _updates_per_step(args: Any) -> int:
    return int(_passes_per_step(args) // args.gradient_accumulation_steps)


def _prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _check_batches(mixer: Mixer, args: Any) -> None:
    if mixer.world_size != 1:
        raise FeedlineError(
            "The trainer shards each step itself, so a sharded mixer would lose rows. "
            "Build the Mixer with rank=0, world_size=1 on every rank."
        )
    if mixer._acknowledge:
        raise FeedlineError("The trainer finishes each step's draws. Leave out acknowledge=True.")
    prompts = args.generation_batch_size // args.num_generations
    if mixer.batch_size != prompts:
        raise FeedlineError(
            f"The mixer's batch_size is {mixer.batch_size}, but TRL takes {prompts} prompts at a "
            f"time ({args.generation_batch_size} completions, {args.num_generations} of each). "
            "Make per_device_train_batch_size x gradient_accumulation_steps x ranks "
            f"{mixer.batch_size * args.num_generations}, or the batch_size {prompts}."
        )
    if _passes_per_step(args) % args.gradient_accumulation_steps:
        raise FeedlineError(
            "With these settings an update takes prompts of the next step before this step has "
            "its rewards. Leave steps_per_generation and generation_batch_size unset."
        )


def _check_checkpoints(args: Any) -> None:
    updates = _updates_per_step(args)
    every = args.save_steps
    if every < 1:  # a share of the run
        every = math.ceil(args.max_steps * every)
    if args.max_steps % updates or (args.save_strategy == "steps" and every % updates):
        raise FeedlineError(
            f"Each batch of completions serves {updates} updates, and a checkpoint between them "
            f"could not resume exactly. Make max_steps and save_steps multiples of {updates}."
        )


def _first_rows(sources: list[tuple[str, Any]]) -> list[Row]:
    rows = [(name, source[0]) for name, source in sources if len(source)]
    for name, row in rows:
        if not isinstance(row, Mapping) or "prompt" not in row:
            raise FeedlineError(f'Source "{name}": TRL needs each row as a dict with a "prompt".')
        if isinstance(row["prompt"], str) != isinstance(rows[0][1]["prompt"], str):
            raise FeedlineError(
                f'Of the sources "{rows[0][0]}" and "{name}", one has text as prompts and the '
                "other has messages. TRL needs one form in a batch: convert one of them."
            )
    return [row for _, row in rows]

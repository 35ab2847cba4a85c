"""What happens between steps: a line of metrics, validation, a checkpoint, a stop on SIGTERM.

A step here is the mixer's. It is `num_iterations` of the Trainer's, which we call updates.
"""

import signal
import sys
import threading
import time
from contextlib import ExitStack
from typing import Any, Self

import torch
from transformers import TrainerCallback

from feedline.errors import printable
from feedline.mixing.mixer import Mixer
from feedline.recipe.rl import RlTable
from feedline.rl.folder import RunFolder
from feedline.runs.files import write_data_state
from feedline.training.metrics import MetricsLog

_STATE_SECONDS = 2.0  # between writes of the data state, if steps are quicker than that
_SOURCE_METRICS = ("reward/", "prompts/", "epochs/", "failed/", "valid_reward/", "valid_failed/")
_TRL_METRICS = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "learning_rate": "lr",
    "entropy": "entropy",
    "kl": "kl",
    "completions/mean_length": "completion_tokens",
}


class RunKeeper(TrainerCallback):
    def __init__(self, table: RlTable, folder: RunFolder, mixer: Mixer, validates: bool) -> None:
        self._table, self._folder, self._mixer, self._validates = table, folder, mixer, validates
        self._resources = ExitStack()
        self._log: MetricsLog | None = None
        self._line: dict[str, Any] = {}  # held back until it is clear that no validation follows
        self._state_written_at = self._step_began_at = time.monotonic()
        self._validated_steps = folder.steps
        self._signalled = self.terminated = False

    def __enter__(self) -> Self:
        if self._folder.writes:
            log = MetricsLog(self._folder.path, self._folder.steps)
            self._log = self._resources.enter_context(log)
            self._resources.callback(self._publish)
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, self._note_signal)
            self._resources.callback(signal.signal, signal.SIGTERM, previous)
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._line:
            self._write_line()
            if time.monotonic() - self._state_written_at > _STATE_SECONDS:
                self._write_state()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        steps, within = divmod(state.global_step, self._table.iterations)
        if within:
            return
        last = steps == self._table.steps
        self.terminated = self._any_rank_signalled(args.device) and not last
        control.should_log = True
        control.should_evaluate = self._validates and (last or _due(steps, self._table.eval_every))
        control.should_save = last or self.terminated or _due(steps, self._table.save_every)
        control.should_training_stop |= self.terminated

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The only end of an epoch is the run's, which `max_epochs` may have brought forward."""
        steps = self._mixer.step
        control.should_training_stop = True
        control.should_save = steps > self._folder.steps
        control.should_evaluate = control.should_save and self._validates
        control.should_evaluate &= steps > self._validated_steps

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._validated_steps = self._mixer.step

    def on_log(self, *_: Any, **event: Any) -> None:
        logs = event["logs"]
        values = {ours: logs[key] for key, ours in _TRL_METRICS.items() if key in logs}
        values |= {key: logs[key] for key in sorted(logs) if key.startswith(_SOURCE_METRICS)}
        if values and self._log:
            self._line |= {"step": self._mixer.step - 1, **values}
            self._show(values)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._publish()
        self._folder.publish(state.global_step, self._mixer.step)

    def _write_line(self) -> None:
        if self._log and self._line:
            self._log.write(self._line)
        self._line = {}

    def _publish(self) -> None:
        self._write_line()
        if self._log:
            self._log.publish()
            self._write_state()

    def _write_state(self) -> None:
        write_data_state(self._folder.path, self._mixer.state_dict())
        self._state_written_at = time.monotonic()

    def _show(self, values: dict[str, Any]) -> None:
        began, self._step_began_at = self._step_began_at, time.monotonic()
        rewards = [
            f"{key} {value:.3f}"
            for key, value in values.items()
            if key.startswith(("reward/", "valid_reward/"))
        ]
        seconds = f"{self._step_began_at - began:.2f} s"
        print(
            printable("  ".join([f"step {self._line['step']}", *rewards, seconds])), file=sys.stderr
        )

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _any_rank_signalled(self, device: torch.device) -> bool:
        if not torch.distributed.is_initialized():
            return self._signalled
        count = torch.tensor(int(self._signalled), device=device)
        torch.distributed.all_reduce(count)
        return bool(count)


def _due(steps: int, every: int) -> bool:
    return every > 0 and steps % every == 0

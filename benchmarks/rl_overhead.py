"""Where the time of a GRPO step goes: feedline's mixer and adapter, the rewards, and TRL.

python benchmarks/rl_overhead.py

Each moment from the first step's draws to the last step's log is charged to the innermost of the
functions named below. The tiny model is the worst case, since its steps are the shortest.
"""

import contextlib
import functools
import io
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from harness import table

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import toy_rl
from trl import GRPOTrainer

from feedline import Mixer, MixerGRPOTrainer
from feedline.rl import scoring
from feedline.rl.callback import RunCallback

ACCOUNTS = {
    "mixer": [(Mixer, "__next__ feedback")],
    "adapter": [
        (MixerGRPOTrainer, "get_batch_samples _calculate_rewards log"),
        (scoring.Scorer, "__call__"),
    ],
    "metrics": [(RunCallback, "on_step_begin on_step_end on_log")],
    "rewards": [(scoring, "_built_in")],
    "TRL": [(GRPOTrainer, "_calculate_rewards log")],
}
# name: model, steps, prompts, generations, completion tokens
CASES = {
    "tiny Llama": (None, 100, 16, 16, 1),
    "SmolLM2-135M-Instruct": ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 2, 4, 48),
}


class Clock:
    def __init__(self):
        self.seconds, self.at_last_log = Counter(), Counter()
        self._accounts, self._since = ["TRL"], None

    def charging(self, account, function):
        @functools.wraps(function)
        def charged(*args, **kwargs):
            self._settle()
            self._accounts.append(account)
            try:
                return function(*args, **kwargs)
            finally:
                self._settle()
                self._accounts.pop()
                if function.__name__ == "log" and "loss" in args[1]:
                    self.at_last_log = self.seconds.copy()

        return charged

    def _settle(self):
        now = time.perf_counter()
        self.seconds[self._accounts[-1]] += now - (self._since or now)
        self._since = now


@contextlib.contextmanager
def clocked():
    clock = Clock()
    with contextlib.ExitStack() as patches:
        for account, places in ACCOUNTS.items():
            for owner, names in places:
                for name in names.split():
                    charged = clock.charging(account, getattr(owner, name))
                    patches.enter_context(patch.object(owner, name, charged))
        yield clock


def step_seconds(folder, model, steps, prompts, generations, tokens):
    sources = {
        task: {"path": toy_rl.write_rows(folder / f"{task}.jsonl", toy_rl.task_rows(task))}
        for task in ("copy", "add")
    }
    recipe = {
        "model": model or toy_rl.write_model(folder / "model"),
        "steps": steps,
        "prompts_per_step": prompts,
        "generations": generations,
        "policy": "reward",
        "output_dir": folder / "run",
        "sources": sources,
        "trl": {
            "max_completion_length": tokens,
            "per_device_train_batch_size": prompts * generations,
        },
    }
    with clocked() as clock, contextlib.redirect_stderr(io.StringIO()):
        toy_rl.run_tables({"rl": recipe})
    return {account: clock.at_last_log[account] / steps for account in ACCOUNTS}


def main():
    rows = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            seconds = step_seconds(Path(scratch), *case)
        share = (seconds["mixer"] + seconds["adapter"]) / sum(seconds.values())
        shape = " x ".join(map(str, case[2:]))
        rows.append([name, shape, *(1000 * value for value in seconds.values()), f"{share:.3%}"])
    columns = [f"{account}, ms" for account in ACCOUNTS]
    table(["Model", "Prompts x generations x tokens", *columns, "Mixer and adapter"], rows)


if __name__ == "__main__":
    main()

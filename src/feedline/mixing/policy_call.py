"""Asking a policy for one step's counts, and checking its answer."""

import copy
from collections.abc import Mapping
from fractions import Fraction

import msgspec

from feedline.errors import FeedlineError
from feedline.mixing.checks import exact_counts, plain_json
from feedline.mixing.context import Policy, PolicyContext
from feedline.mixing.rules import Rules
from feedline.mixing.state import PolicyMemory


def call_policy(
    policy: Policy,
    rules: Rules,
    step: int,
    sizes: Mapping[str, int],
    drawn: Mapping[str, int],
    memory: PolicyMemory,
) -> tuple[dict[str, int], PolicyMemory]:
    """The count for each source in `sizes`, and the memory after the step.

    The policy gets copies, so one that fails half-way leaves `memory` as it was.
    """
    weights = rules.phases[0]
    total = sum(weights.values(), Fraction(0))
    batch_size = rules.batch_size_at(step)
    context = PolicyContext(
        step=step,
        batch_size=batch_size,
        sizes=dict(sizes),
        weights={name: float(weights[name] / total) for name in sizes},
        drawn={name: drawn[name] for name in sizes},
        feedback=copy.deepcopy(memory.feedback),
        state=copy.deepcopy(memory.state),
        _owed=dict(memory.owed),
    )
    try:
        answer = policy(context)
    except StopIteration as error:  # the caller's loop would take it for the end of the run
        raise FeedlineError(f"The policy raised StopIteration at step {step}.") from error
    counts = exact_counts(answer, sizes, batch_size, f"The policy's answer at step {step}")
    state = plain_json(context.state, f"The policy's state at step {step}")
    return counts, msgspec.structs.replace(memory, state=state, owed=context._owed)

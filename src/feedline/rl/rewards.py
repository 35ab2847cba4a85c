"""The built-in rewards. Each compares a completion with a row's answer and gives 1 or 0.

A reward that cannot decide raises: only a completion that was judged may score 0.
"""

import re
from functools import lru_cache
from typing import Any

_MATH_SECONDS = 5
_FINAL_LINE = re.compile(r"(?:^|\s)####(?!#)(.+)")  # "#### 42", but no deeper Markdown heading
# Text with a formula in \boxed, \( \), \[ \] or $ $.
_DELIMITED = re.compile(r"\\boxed|(?<!\\)\\[(\[]|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
# Such as "-$1,234.50."; the groups are the sign before the $, and the number.
_PLAIN_NUMBER = re.compile(r"(-?)\$?(-?\d{1,3}(?:,\d{3})+(?:\.\d+)?|-?\d+(?:\.\d+)?)\.?")
_SCIENTIFIC = re.compile(r"(-?\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})")
_EMPTY_BOX = re.compile(r"\\boxed\{\s*\}")

# Such as "\boxed{B}" or "\boxed{\text{(B) Paris}}".
_BOXED_CHOICE = (
    r"\\boxed\{\s*(?:\\(?:text|textbf|mathrm|mathbf)\{\s*)?\(?([A-Za-z])(?:\)?\s*\}|[).:]\s)"
)
# Such as "The answer is (b)" or "Option: B".
# A bare "A" or "I" before a lower-case word is English, not a choice.
_STATED_CHOICE = (
    r"(?i:answer|choice|option)\**(?:\s+is\b:?|\s*:)[\s*]*(?:(?i:option|choice)\s+)?"
    r"(?:(?:\\?[(\[]|[$'\"])([A-Za-z])(?:\\?[)\]]|[$'\"])"
    r"|(?![AI] (?!because|since|as\b)[a-z]|I')([A-Z])\b|([a-z])[.*]*\s*$)"
)
_NAMED_CHOICE = re.compile(f"{_BOXED_CHOICE}|{_STATED_CHOICE}", re.MULTILINE)
# Such as "B. Paris" or "**(b)**", at the very start.
_LEADING_CHOICE = re.compile(r"[\s*]*\(?([A-Za-z])\**(?:[).:](?:[\s*.]|\Z)|[ \t]*(?:\r?\n|\Z))")


class RewardFailure(Exception):
    """A reward could not be computed. The completion is neither right nor wrong."""


def final_line(text: str) -> str | None:
    """What follows `####` on the last line, which is how GSM8K marks a final answer."""
    found = _FINAL_LINE.search(text.rstrip().rpartition("\n")[2])
    return found[1].strip() if found else None


def math_reward(completion: str, answer: str) -> float:
    """Works in the main thread only, where math-verify can set its alarm."""
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    completion = _EMPTY_BOX.sub("", completion)  # an echo of the prompt, not a second answer
    marked = final_line(completion)
    if marked and _PLAIN_NUMBER.fullmatch(marked):
        completion = _as_latex(marked)  # or two prices earlier on would pass for a formula
    try:
        expected = _parsed_answer(answer)
        given = parse(completion, parsing_timeout=_MATH_SECONDS, raise_on_error=True)
        if given and timeout(_MATH_SECONDS)(_far_apart)(expected[0], given[0]):
            return 0.0
        return float(verify(expected, given, timeout_seconds=_MATH_SECONDS, raise_on_error=True))
    except TimeoutException:
        raise RewardFailure(f"math-verify took more than {_MATH_SECONDS} s") from None


def exact_reward(completion: str, answer: str) -> float:
    return float(completion.strip() == answer.strip())


def choice_reward(completion: str, answer: str) -> float:
    """The last letter that is boxed or called the answer counts; failing that, a leading one."""
    named = list(_NAMED_CHOICE.finditer(completion))
    found = named[-1] if named else _LEADING_CHOICE.match(completion)
    if found is None:
        return 0.0
    letter = "".join(found.groups(""))  # only one of the groups has matched
    return float(letter.upper() == answer)


BUILT_IN = {"math": math_reward, "exact": exact_reward, "choice": choice_reward}


@lru_cache(maxsize=4096)
def _parsed_answer(answer: str) -> Any:
    from math_verify import parse

    parsed = parse(_as_latex(answer), parsing_timeout=_MATH_SECONDS, raise_on_error=True)
    if not parsed:
        raise RewardFailure(f"math-verify finds no expression in the answer {answer[:80]!r}")
    return parsed


def _far_apart(expected: Any, given: Any) -> bool:
    """Whether both are numbers, too unlike in size for rounding or a percent sign to explain.

    math-verify would try to simplify their difference, which for high powers outlasts its time.
    """
    if not all(getattr(value, "is_number", False) for value in (expected, given)):
        return False
    try:
        small, large = sorted(abs(value.evalf(strict=True)) for value in (expected, given))
        return bool(large > 1000 * (small + 1))
    except (ArithmeticError, TypeError, ValueError):  # no precision left, or no real size
        return False


def _as_latex(answer: str) -> str:
    """math-verify reads a formula only between delimiters, and data sets often leave them out."""
    if number := _PLAIN_NUMBER.fullmatch(answer):
        answer = number[1] + number[2].replace(",", "")
    elif number := _SCIENTIFIC.fullmatch(answer):  # in LaTeX, that e would be Euler's number
        answer = rf"{number[1]} \times 10^{{{int(number[2])}}}"
    return answer if _DELIMITED.search(answer) else f"\\boxed{{{answer}}}"

"""The types of a config's values, with the spellings that each accepts."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from jaxlm_data.checks import token_count
from jaxlm_data.config.document import SpelledInt, scalar

_YES_NO = {"yes": True, "on": True, "no": False, "off": False}


def _flag(value: object) -> object:
    return _YES_NO.get(value.lower(), value) if isinstance(value, str) else value


def _word(value: object) -> object:
    return value.spelling if isinstance(value, SpelledInt) else value


def _whole_number(value: object) -> object:
    """Lets `1e5` stand for an integer."""
    if isinstance(value, SpelledInt) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value


def _by_step(value: object) -> object:
    """Reads a mapping's keys as steps, where `1000` and `1_000` are the same."""
    if not isinstance(value, dict):
        return value
    steps = {_whole_number(scalar(key)): item for key, item in value.items()}
    if len(steps) < len(value):
        raise ValueError("duplicate key: one step is given twice")
    return steps


def _counts_by_step(value: object) -> object:
    return _by_step(value) if isinstance(value, dict) else {0: value}


def _size(value: object) -> object:
    if value not in (None, "epoch") and type(_whole_number(value)) is not int:
        raise ValueError("it must be a count or 'epoch'")
    return _whole_number(value)


def _ranges(value: object) -> object:
    if value is not None and not isinstance(value, str):
        raise ValueError("it must be a range of fractions, such as 0-0.95 for the first 95%")
    return value


def _tokens(value: object) -> object:
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return value
    try:
        return token_count("it", value)
    except ValueError:
        raise ValueError("it must be a positive whole number, such as 2e12, 2T or 300B") from None


def _limit(value: object) -> object:
    each = value.values() if isinstance(value, dict) else [value]
    if not all(isinstance(n, int | float) and not isinstance(n, bool) and n > 0 for n in each):
        raise ValueError("it must be a positive number, or one for each of some sources")
    return {name: float(n) for name, n in value.items()} if isinstance(value, dict) else value


Int = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[Int, Field(ge=0)]
Positive = Annotated[Int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Word = Annotated[str, BeforeValidator(_word)]
Words = Annotated[list[Word], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
CountsByStep = Annotated[dict[Count, Positive], BeforeValidator(_counts_by_step)]
AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Size = Annotated[Any, BeforeValidator(_size)]
Ranges = Annotated[str, BeforeValidator(_ranges)]
Tokens = Annotated[int, BeforeValidator(_tokens)]
Limit = Annotated[float | dict[str, float], BeforeValidator(_limit)]
BY_STEP = BeforeValidator(_by_step)
Options = Annotated[dict[str, Any], AfterValidator(lambda value: json.loads(json.dumps(value)))]

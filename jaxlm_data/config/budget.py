"""A run's length in tokens, and the stages that are placed by steps, tokens or shares of it."""

import dataclasses
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Literal, NamedTuple

from jaxlm_data.checks import token_count
from jaxlm_data.config.document import scalar
from jaxlm_data.order.steps import Steps

_SHARE = re.compile(r"(\d{1,3}(?:\.\d{1,12})?) ?%", re.ASCII)


class Amount(NamedTuple):
    """A part of a run, with the `text` that gave it."""

    unit: Literal["steps", "tokens", "share"]
    value: Fraction
    text: str


def amount(given: object) -> Amount:
    """Reads 2000 as steps, "300B" or "4096 tokens" as tokens, and "90%" as a share of the run."""
    text = str(given).strip()
    number = scalar(re.sub(" ?steps?$", "", text))
    if isinstance(number, int | float) and not isinstance(number, bool):
        if 0 <= number < 2**63 and number == int(number):
            return Amount("steps", Fraction(int(number)), text)
    elif found := _SHARE.fullmatch(text):
        if Fraction(found[1]) <= 100:
            return Amount("share", Fraction(found[1]) / 100, text)
    elif text[:1].isdecimal():
        return Amount("tokens", Fraction(token_count("it", text, 0)), text)
    raise ValueError(
        f"it must be a whole number of steps, tokens such as 300B, or a share of the run up to "
        f"100%, but is {text!r:.60}."
    )


class Timing(NamedTuple):
    start: Amount
    ramp: Amount | None


@dataclasses.dataclass
class Budget:
    """Notes what is made to depend on the run's length, so that a resume can say what to pin.

    Attributes:
        slots: In a row.
        tokens: The run's, unless it is infinite.
    """

    steps: Steps
    slots: int
    tokens: int | None
    shared: list[Timing] = dataclasses.field(default_factory=list)
    unimax: list[str] = dataclasses.field(default_factory=list)

    def placed(self, timing: Timing) -> tuple[int, int]:
        """Returns a stage's step, and the rows of its ramp. A skip changes neither."""
        if any(each and each.unit == "share" for each in timing):
            self._require_end("A share of the run")
            self.shared.append(timing)
        return self._placed(timing, self.tokens or 0)

    def rows_for(self, place: str) -> int:
        """Returns the run's rows, for the UniMax weights at a place in the file."""
        self._require_end("unimax")
        if place not in self.unimax:
            self.unimax.append(place)
        return self._rows()

    def _require_end(self, user: str) -> None:
        if not self.tokens:
            raise ValueError(f"{user} needs the run's length. Give tokens or steps at the top.")

    def _rows(self) -> int:
        return self.steps.place(self.steps.holding(-(-(self.tokens or 0) // self.slots)))

    def _placed(self, timing: Timing, tokens: int) -> tuple[int, int]:
        def rows_in(part: Amount) -> int:
            count = part.value * tokens if part.unit == "share" else part.value
            return math.ceil(count / self.slots)

        start, ramp = timing
        step = int(start.value) if start.unit == "steps" else self.steps.holding(rows_in(start))
        if ramp is None:
            return step, 0
        if ramp.unit != "steps":
            return step, rows_in(ramp)
        return step, self.steps.place(step + int(ramp.value)) - self.steps.place(step)

    def describe(self) -> dict[str, int]:
        return {"tokens": self.tokens or 0, "rows": self._rows()}

    def pins(self, saved: Mapping[str, int], step: int) -> str:
        pins = []
        for timing in self.shared:
            then, now = (self._placed(timing, n) for n in (saved["tokens"], self.tokens or 0))
            if min(then[0], now[0]) >= step:
                continue
            if then[0] != now[0]:
                pins.append(f"write the stage `{timing.start.text}:` as `{then[0]}:`")
            if then[1] != now[1]:
                pins.append(
                    f"give the stage at step {then[0]} `ramp: {then[1] * self.slots} tokens`"
                )
        if saved["rows"] != self._rows():
            pins += [f"add `rows: {saved['rows']}` to {place}" for place in self.unimax]
        if not pins:
            return ""
        return (
            f"The run's length has changed from {saved['rows']:,} rows to {self._rows():,}, and "
            f"with it what is given as a share of it. To pin the past, {', and '.join(pins)}."
        )

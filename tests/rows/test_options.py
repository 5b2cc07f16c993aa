"""A built-in kind states its options once, and its repr and its settings follow from them."""

import inspect

import pytest

import jaxlm_data as jd
from jaxlm_data.config import schema
from jaxlm_data.rows.base import Options
from tests.helpers import ROOT, assert_same, documents, everything

CORPUS = jd.Corpus.from_documents(documents([3, 9, 4, 6, 2, 5]))
LABELLED = jd.tokenize([{"text": "abc", "n": 1}, {"text": "de", "n": 2}], "bytes", keep=["n"])
PLAIN = jd.Windows(CORPUS, 8, targets=False)
WINDOWED = {"overlap": 1, "targets": False, "segments": True, "prefix": [7], "suffix": [8]}
# For each kind: its inputs, the options that it needs, and another value for each of its options.
KINDS = {
    jd.Windows: (
        [CORPUS],
        {"length": 6, "overlap": 2},
        WINDOWED
        | {"length": 5, "pad_id": 9, "remainder": "drop", "first": "full"}
        | {"documents": True},
    ),
    jd.RandomWindows: (
        [CORPUS],
        {"length": 6, "seed": 0},
        WINDOWED | {"length": 5, "pad_id": 9, "seed": 1},
    ),
    jd.Packed: (
        [CORPUS],
        {"length": 6},
        {"length": 5, "long": "drop", "targets": False, "min_length": 4, "short_prob": 0.5}
        | {"max_segments": 1, "attention_span": True, "documents": True, "seed": 1, "pad_id": 9},
    ),
    jd.Examples: (
        [LABELLED],
        {"length": 9, "long": "truncate"},
        {"length": 10, "long": "drop", "pad": "left", "targets": False, "pad_id": 9}
        | {"keep": "tail", "suffix": [8], "columns": ["n"]},
    ),
    jd.Pairs: (
        [CORPUS, CORPUS],
        {"input_length": 5, "target_length": 5},
        {"input_length": 4, "target_length": 4, "keep": "tail", "pad_id": 9}
        | {f"{side}_{end}": [7] for side in ("input", "target") for end in ("prefix", "suffix")},
    ),
    jd.Masked: (
        [PLAIN],
        {"mask_id": 1, "vocab_size": 50, "seed": 0},
        {"mask_id": 2, "vocab_size": 60, "seed": 1, "rate": 0.5, "special_ids": [3]}
        | {"column": "encoder_tokens"},
    ),
    jd.SpanCorrupted: (
        [CORPUS],
        {"input_length": 8, "sentinel_id": 99, "eos_id": 1, "seed": 0},
        {"input_length": 9, "sentinel_id": 98, "eos_id": 2, "seed": 1, "density": 0.3}
        | {"mean_span": 2, "prefix": [7], "target_length": 20, "pad_id": 9, "sentinels": 50},
    ),
    jd.NgramFilter: ([PLAIN], {}, {"min_period": 2, "max_period": 5, "count": 3}),
}
MOVE_NO_ROW = {(jd.Windows, "remainder"), (jd.SpanCorrupted, "sentinels")}
CASES = [(kind, name) for kind, (_, _, others) in KINDS.items() for name in others]


def test_every_kind_is_listed_here_and_in_the_manual():
    exported = {getattr(jd, name) for name in jd.__all__}
    kinds = {each for each in exported if inspect.isclass(each) and issubclass(each, jd.Rows)}
    bases = {jd.Rows, jd.SpanRows, jd.IndexRows, jd.Transform, jd.Mixture}
    assert kinds - bases - {jd.Samples, jd.Zip} == KINDS.keys()  # which have settings of their own
    config = (ROOT / "docs/reference/config.md").read_text()
    assert [key for key in (*schema.KINDS, *schema.TRANSFORMS) if f"`{key}" not in config] == []


@pytest.mark.parametrize("kind", KINDS)
def test_every_argument_is_an_input_or_an_option(kind):
    """One that was left out would be in no state, so a resume would not notice a change in it."""
    inputs, needed, _ = KINDS[kind]
    arguments = list(inspect.signature(kind).parameters)[len(inputs) :]
    assert kind(*inputs, **needed)._options.to_dict().keys() == set(arguments)


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_changed_option_shows_in_the_repr_and_the_state_and_is_made_again(kind, name):
    inputs, needed, others = KINDS[kind]
    plain = kind(*inputs, **needed)
    if name == "column":
        inputs = [jd.Pairs(CORPUS, CORPUS, 5, 5)]
    changed = kind(*inputs, **needed | {name: others[name]})
    assert f"{name}=" in repr(changed) and repr(changed) != repr(plain)
    assert (changed.settings() == plain.settings()) == ((kind, name) in MOVE_NO_ROW)
    again = kind(*inputs, **changed._options.to_dict())
    assert repr(again) == repr(changed)
    assert_same(again.take([0, 1]), changed.take([0, 1]))


def test_a_later_option_is_in_a_state_only_when_it_is_set():
    def settings(first):
        return Options(jd.Windows, CORPUS, length=4, first=first, _later=["first"]).to_settings()

    assert settings("stride") == {"kind": "Windows", "length": 4}
    assert settings("full") == {"kind": "Windows", "length": 4, "first": "full"}


def test_a_users_kind_may_have_options_of_its_own():
    class Mine(jd.Transform):
        def __init__(self, parent):
            super().__init__(parent, seed=3)
            self._options = {"anything": object()}

        def apply(self, rows, keys):
            return rows

    assert Mine(PLAIN).settings() == {"kind": "Mine", "seed": 3}
    assert_same(everything(Mine(PLAIN)), everything(PLAIN))

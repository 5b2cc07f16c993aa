"""The keys come from signatures: a new option needs no edit to the config, and a kind one line."""

import inspect
from collections.abc import Sequence

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.config import schema
from jaxlm_data.config.signatures import Signature
from tests.helpers import assert_same, everything, megatron, python


class Backwards(jd.Packed):
    def __init__(
        self, corpus, length: int, *, backwards: bool = False, marks: Sequence[int] = (), **options
    ):
        super().__init__(corpus, length, **options)
        self.backwards, self.marks = backwards, marks

    def spans(self, indices, epochs):
        return super().spans(len(self) - 1 - indices if self.backwards else indices, epochs)


def shift(rows, *, by: int, seed: int):
    return rows.map(lambda row: row | {"tokens": row["tokens"] + by + seed})


@pytest.fixture
def load(tmp_path):
    np.save(tmp_path / "a.npy", np.array([1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9, 0]))

    def run(keys):
        text = "length: 4\nbatch_size: 1\nseed: 7\nsources:\n  a:\n    path: a.npy\n"
        lines = ["eos_id: 0", "targets: no", "shuffle: no", *keys]  # from line 7 on
        (tmp_path / "run.yaml").write_text(text + "".join(f"    {line}\n" for line in lines))
        return jd.load_config(tmp_path / "run.yaml")

    run.corpus = jd.Corpus(tmp_path / "a.npy", eos_id=0)
    return run


def test_a_new_kind_is_one_line(load, monkeypatch):
    monkeypatch.setitem(schema.KINDS, "backwards", schema.Kind(Backwards))
    forwards = everything(jd.Packed(load.corpus, 4, targets=False))["tokens"].tolist()
    assert sorted(forwards) == [[1, 2, 3, 0], [4, 5, 6, 0], [7, 8, 9, 0]]
    for spelling, expected in {"yes": forwards[::-1], "no": forwards, "null": forwards}.items():
        config = load(["rows: backwards", f"backwards: {spelling}", "marks: [1e2]", "pad_id: 9"])
        assert everything(config.rows)["tokens"].tolist() == expected
    for keys, message in [
        (["backwards: 3"], ":11: sources.a.backwards: it must be a valid boolean"),
        (["marks: [a]"], ":11: sources.a.marks.0: it must be a valid integer"),
        (["bakcwards: yes"], ":11: sources.a.bakcwards: unknown key. The nearest is 'backwards'"),
        (["overlap: 1"], ":11: sources.a.overlap: this key does not apply to backwards"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(["rows: backwards", *keys])
    with pytest.raises(ValueError, match=":10: sources.a.backwards: .* not apply to windows"):
        load(["backwards: yes"])


def test_a_new_transform_is_one_line(load, monkeypatch):
    monkeypatch.setitem(schema.TRANSFORMS, "shift", Signature(shift))
    assert load(["shift: {by: 1e2}"]).train[0]["tokens"].tolist() == [[108, 109, 110, 107]]
    assert load(["shift: {by: 10, seed: 0}"]).train[0]["tokens"].tolist() == [[11, 12, 13, 10]]
    with pytest.raises(ValueError, match=":10: sources.a.shift.by: this key is required"):
        load(["shift: {}"])


# Gives each one more argument before the config is imported, as an edit to its source would.
NEW_OPTIONS = """
import functools, inspect, sys
import jaxlm_data as jd
from jaxlm_data.compat import cerebras, megatron
from jaxlm_data.feed.schedule import Schedule

def add_option(owner, attribute, name):
    function = getattr(owner, attribute)
    signature = inspect.signature(function, eval_str=True)
    new = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=0, annotation=int)

    @functools.wraps(function)
    def with_option(*inputs, **options):
        print(name, repr(options.pop(name, 0)))
        return function(*inputs, **options)

    with_option.__signature__ = signature.replace(parameters=[*signature.parameters.values(), new])
    setattr(owner, attribute, with_option)

for kind in (jd.Corpus, jd.Packed, jd.NgramFilter, jd.Mixture, Schedule):
    add_option(kind, "__init__", f"new_of_{kind.__name__.lower()}")
add_option(megatron, "from_megatron", "new_of_megatron")
add_option(cerebras, "from_cerebras", "new_of_cerebras")
jd.load_config(sys.argv[1])
"""


def test_a_new_option_needs_no_edit(load, tmp_path):
    (tmp_path / "run.yaml").write_text(
        "{length: 4, batch_size: 1, new_of_schedule: 5e0, new_of_mixture: 4, sources: {a: {"
        "path: a.npy, eos_id: 0, new_of_corpus: 1, rows: packed, new_of_packed: 2, "
        "ngram_filter: {new_of_ngramfilter: 3}}}}"
    )
    kinds = ["corpus", "packed", "ngramfilter", "mixture", "schedule"]
    printed = python("-c", NEW_OPTIONS, tmp_path / "run.yaml").splitlines()
    assert printed == [f"new_of_{kind} {number}" for number, kind in enumerate(kinds, 1)]
    megatron(tmp_path / "books", [[np.arange(99)]])
    (tmp_path / "run.yaml").write_text(
        "{length: 4, batch_size: 1, cerebras: {new_of_cerebras: 7}, sources: {a: {weight: 1, "
        "megatron: {data_path: books, samples: [9, 0, 0], split: 1, new_of_megatron: 6}}}}"
    )
    printed = python("-c", NEW_OPTIONS, tmp_path / "run.yaml").splitlines()
    assert {"new_of_megatron 6", "new_of_cerebras 7"} <= set(printed)


@pytest.mark.parametrize("name", schema.KINDS)
def test_no_option_of_a_kind_is_hidden_by_a_key_of_every_source(name):
    kind = schema.KINDS[name]
    options = list(inspect.signature(kind.make).parameters)[kind.section.inputs :]
    assert set(options) - {"cache"} == {each.name for each in kind.signature.keys.values()}


def test_every_option_of_a_corpus_a_mixture_and_batches_is_a_key():
    keys = {*schema.Run.model_fields, *schema.Files.model_fields}
    of_corpus = {"paths", "allow_missing"}  # which describes no run
    for kind, inputs in [(jd.Corpus, of_corpus), (jd.Mixture, set()), (jd.Batches, {"rows"})]:
        assert set(inspect.signature(kind).parameters) - keys == inputs


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["overlap: -1"], ":10: sources.a.overlap: overlap must be at least 0"),
        (["remainder: pda"], ":10: sources.a.remainder: remainder must be one of 'pad', 'drop'"),
        (["prefix: [1e12]"], ":10: sources.a.prefix: each id in prefix must be at most"),
        (["ngram_filter:", "  count: 0"], ":11: sources.a.ngram_filter.count: count must be"),
    ],
)
def test_a_value_that_python_refuses_gets_the_line_of_its_key(load, keys, message):
    with pytest.raises(ValueError, match=message):
        load(keys)


def test_null_takes_back_the_key_of_another_kind_but_excuses_no_slip(load):
    assert_same(load(["rows: packed", "overlap: null"]).train[0], load(["rows: packed"]).train[0])
    with pytest.raises(ValueError, match="ovrelap: unknown key"):
        load(["ovrelap: null"])

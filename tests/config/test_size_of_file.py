"""A config is read in time and memory that follow its size.

Nothing is timed. Work is counted in calls, and the long words would take hours in quadratic time.
"""

import cProfile
import itertools
import pstats

import pytest

from jaxlm_data.config.yaml import Document
from tests.helpers import traced

TOP = "length: 4\nbatch_size: 2\n"
SOURCE = "{path: a.h5, eos_id: 0, weight: 1}"
RUN = f"{TOP}sources: {{a: {SOURCE}}}\n"
WHERE = TOP + "sources: {a: {path: a.h5, eos_id: 0, documents: {where: '%s'}}}"
LONG = 900_000


@pytest.mark.parametrize(
    ("form", "word", "message"),
    [
        (RUN + "steps: %sx", "1", "steps: it must be a valid integer"),
        (RUN + "steps: 1.%sx", "1_", "steps: it must be a valid integer"),
        (RUN + "steps: '%s'", ".", "steps: it must be a valid integer"),
        (RUN + "steps: '%s'", "://a:", "steps: it must be a valid integer"),
        (RUN + "tokens: %sx", "1", "tokens: it must be a positive whole number"),
        (RUN + "? %s\n: 1", "step", "unknown key"),
        (RUN + "stages: {? %sx : {a: 1}}", "1", "whole number of tokens"),
        (RUN + "stages: {1: {? %s : 1}}", "a/", "no such source"),
        (RUN + "stages: {1: {weights: {a: 1}, ramp: 'x%sx'}}", " ", "whole number of steps"),
        (TOP + "sources: {a: {rows: %s}}", "a.", "or module:name"),
        (TOP + "sources: {a: {path: a.h5, subset: %sx}}", "1", "Each range of a subset"),
        (TOP + "sources: {a: {path: a.h5, subset: 0-%sx}}", "1", "Each range of a subset"),
        (TOP + "sources: {a: {path: %s}}", "a", "sources.a"),
        (TOP + "sources: {a: {path: %s}}", "a/", "sources.a"),
        (TOP + "sources: {a: {megatron: {data_path: %sx, samples: [1, 1, 1]}}}", "1", "sources.a"),
        (
            TOP + "sources: {a: {megatron: {data_path: a, samples: [], split: %sx}}}",
            "1",
            "ources.a",
        ),
        (WHERE, " ", "is not a condition"),
        (WHERE, "a ", "is not a condition"),
        (WHERE % "a%sb", " ", "is not a condition"),
        (WHERE % "a%s", " in", "is not a condition"),
        (WHERE % "length > %sx", "1", "is not a condition"),
    ],
    ids=itertools.count(),
)
def test_a_long_word_is_refused(load, form, word, message):
    with pytest.raises(ValueError, match=message):
        load(form % (word * (LONG // len(word))))


def test_a_short_config_takes_little_memory(load, tmp_path):
    (tmp_path / "found.json").write_text('{"version": 1, "sources": {"a": [0]}}')
    text = RUN + "exclude: {0: found.json}"
    load(text)  # so that everything is imported
    assert traced(lambda: load(text)).peak < 4 << 20


@pytest.mark.parametrize(
    "text",
    [
        f"a: &a {'x' * 400_000}\nb: [{'*a, ' * 100_000}]",
        f"? {'x' * 400_000}\n: [{'a, ' * 100_000}]",
    ],
    ids=["value", "key"],
)
def test_a_long_word_counts_each_time_that_it_is_used(load, text):
    with pytest.raises(ValueError, match="characters .* once its aliases are expanded"):
        load(text)


def test_many_merges_keep_the_first_value_of_each_key(tmp_path):
    many = ", ".join(f"k{i}: 1" for i in range(50_000))
    (tmp_path / "a.yaml").write_text(f"{{<<: [{{{many}}}, {'{},' * 140_000} {{k0: 2, last: 2}}]}}")
    expected = {f"k{i}": 1 for i in range(50_000)} | {"last": 2}
    assert Document(str(tmp_path / "a.yaml")).data == expected


def many(count, form):
    return "{" + ", ".join(form.replace("#", str(i)) for i in range(count)) + "}"


NESTED = f"s#: {{weight: 1, sources: {{a: {SOURCE}}}}}"
UNIMAX = "s#: {weight: 1, weights: {unimax: 9}, sources: {a: {path: a.h5}}}"
SHAPES = {
    "sources": lambda n: f"sources: {many(n, f's#: {SOURCE}')}",
    "stages": lambda n: f"sources: {{a: {SOURCE}}}\nstages: {many(n, '1#: {a: 1#}')}",
    "paths": lambda n: f"sources: {many(n, NESTED)}\nstages: {{5: {many(n, 's#/a: 1')}}}",
    "unimax": lambda n: f"steps: 9\nsources: {many(n, UNIMAX)}",
    "exclusions": lambda n: f"sources: {{a: {SOURCE}}}\nexclude: {many(n, '#: [1]')}",
    "sides": lambda n: (
        "sources: {z: {documents: {where: length > 1}, sides: "
        + many(n, "s#: {path: a.h5, eos_id: 0}")
        + "}}"
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_four_times_the_keys_are_four_times_the_work(load, shape):
    def calls(count):
        profile = cProfile.Profile()
        # With so long a comment, libyaml parses both, and hides little of the rest.
        profile.runcall(load, f"{TOP}{SHAPES[shape](count)}\n#{'.' * 40_000}")
        return pstats.Stats(profile).total_calls

    calls(2)  # which builds the models
    assert calls(160) < 4.5 * calls(40)

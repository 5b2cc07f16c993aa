"""How a job calls a user's code, and tells it from an edited copy."""

import datetime
import fractions
import functools
import operator
import os
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import numbered, python
from tests.jobs.test_concurrent_jobs import held, prepare, text  # noqa: F401


def look_up(record, table, *, scale=1):
    return [int(table["id"]) * scale], [1]


def with_setting(value):
    return functools.partial(look_up, table={"id": 1, "setting": value})


def defined(source):
    names = {"__name__": "mine", "functools": functools}
    exec(source, names)
    return names["it"]


def in_inherited_slot(value):
    thing = type("Child", (type("Base", (), {"__slots__": ("a",)}),), {"__slots__": ()})()
    thing.a = value
    return thing


def callable_object(source, token=1):
    names = {"__name__": "mine"}
    exec(f"class Fn:\n def __call__(self, record): return [self.token + {source}], [1]", names)
    fn = names["Fn"]()
    fn.token, fn.itself, fn.pattern = token, fn, re.compile("a")
    return fn


@pytest.mark.parametrize(
    "make",
    [
        lambda n: callable_object(n),
        lambda n: callable_object(0, token=n),
        lambda n: callable_object(0, token=n).__call__,
        lambda n: functools.partial(look_up, table={"id": n}),
        lambda n: functools.partial(look_up, table={"id": np.array(n)}),
        lambda n: functools.partial(look_up, table={"id": 1, "words": {"a", n}}),
        lambda n: with_setting(jnp.arange(3) * n),
        lambda n: with_setting(np.array([str(n)], object)),
        lambda n: with_setting(np.array([n], "datetime64[D]")),
        lambda n: with_setting(datetime.date(2020, 1, n)),
        lambda n: with_setting(fractions.Fraction(n, 3)),
        lambda n: with_setting(slice(n)),
        lambda n: with_setting((int, float)[n - 1]),
        lambda n: with_setting(operator.itemgetter(n)),
        lambda n: with_setting(f"Question {n}: {{}}".format),
        lambda n: with_setting(re.compile(str(n)).sub),
        lambda n: with_setting(in_inherited_slot(n)),
        lambda n: with_setting(defined(f"it = functools.cache(lambda: {n})")),
        lambda n: with_setting(defined(f"class it: a = property(lambda self: {n})")),
        lambda n: with_setting(defined(f"class it: a = staticmethod(lambda: {n})")),
    ],
)
def test_edited_code_or_settings_are_another_job(make):
    assert prepare(make(1)) == prepare(make(1))
    with pytest.raises(jd.DataError, match="other code.*overwrite=True"):
        prepare(make(2))


def test_an_edited_kind_of_rows_is_another_job():
    def kind(row):
        names = {"__name__": "mine", "jd": jd}
        body = f"rows['tokens'][rows['tokens'] == {row}] = 0; return rows"
        exec(f"class Kind(jd.Transform):\n def apply(self, rows, keys): {body}", names)
        return names["Kind"](numbered(1000))

    assert jd.write(kind(1), "out") == jd.write(kind(1), "out")
    with pytest.raises(jd.DataError, match="other code"):
        jd.write(kind(2), "out")


def test_code_has_one_digest_in_every_process():
    script = """if True:
        import functools, threading
        from jaxlm_data.jobs.identity import code_digest
        class Fn:
            words = {"a", "b", "c"}
            def __call__(self, record, table): return record in {"d", "e", "f"}
        fn = Fn()
        fn.lock = threading.Lock()
        print(code_digest(functools.partial(fn, table=dict.fromkeys(Fn.words))))"""
    seeds = ({**os.environ, "PYTHONHASHSEED": str(seed)} for seed in range(3))
    assert len({python("-c", script, env=environment) for environment in seeds}) == 1


@pytest.mark.parametrize(
    ("function", "token"),
    [
        (lambda record, offset=5: ([offset], [1]), 5),
        (functools.partial(lambda record, offset: ([offset], [1]), offset=6), 6),
        (lambda record, **options: ([len(options)], [1]), 0),
        (lambda record, tok: ([tok.eos_id], [1]), 256),
        (lambda record, tokenizer=None: ([tokenizer.eos_id], [1]), 256),
        (lambda record, less=6, *, tokenizer: ([tokenizer.eos_id - less], [1]), 250),
        (functools.partial(lambda record, tokenizer: ([tokenizer], [1]), tokenizer=7), 7),
    ],
)
def test_a_function_gets_the_tokenizer_only_if_it_asks(function, token):
    prepare(function)
    assert held() == {token}


def test_a_url_in_place_of_code_is_shown_without_its_secrets():
    with pytest.raises(ValueError, match=r"module:name, not 'http://127.0.0.1/code.py'\.$"):
        jd.tokenize(["a"], "bytes", function="http://me:word@127.0.0.1/code.py?key=word")

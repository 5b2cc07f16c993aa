"""Batch sizes in the units of stages, against a loop that counts tokens step by step."""

import itertools
import pickle
import random
import re
from fractions import Fraction

import pytest

import jaxlm_data as jd

SOURCES = "length: 4\nsources: {a: {path: a.h5, weight: 1}, b: {path: b.h5, weight: 0}}\n"


def sizes_of(train):
    return [train.position(step + 1) - train.position(step) for step in range(len(train))]


def by_loop(sizes, budget):
    """Each size begins at the first step before which its count has been reached."""

    def is_reached(key):
        if key.endswith("%"):
            return seen >= Fraction(key[:-1]) / 100 * budget
        return seen >= int(key.split()[0]) if key.endswith("tokens") else len(run) >= int(key)

    run, seen, waiting, size = [], 0, dict(sizes), None
    while seen < budget:
        for key in list(filter(is_reached, waiting)):
            size = waiting.pop(key)
        run.append(size)
        seen += 4 * size
    return run


@pytest.mark.parametrize("seed", range(12))
def test_sizes_begin_where_a_loop_says_and_with_their_stages(load, seed):
    rng = random.Random(seed)
    keys = [str(rng.randrange(5, 200)), f"{rng.randrange(99, 5000)} tokens", f"{seed * 7 + 3}.5%"]
    rng.shuffle(keys)
    sizes = dict(zip([*keys, "0"], rng.sample(range(1, 12), 4), strict=True))
    expected = by_loop(sizes, 9001)
    text = f"{SOURCES}tokens: 9001\nbatch_size: {sizes}\nstages: {{{keys[0]}: {{b: 1}}}}"
    train = load(text).train
    assert sizes_of(train) == expected
    step = expected.index(sizes[keys[0]])
    assert not train[step - 1]["source"].any() and train[step]["source"].all()


@pytest.mark.parametrize(("first", "second"), [(8, 32), (32, 8), (3, 7), (5, 5)])
@pytest.mark.parametrize("steps", [1000, 97])
def test_a_share_of_a_run_in_steps(load, first, second, steps):
    text = f"steps: {steps}\nbatch_size: {{0: {first}, 50%: {second}}}\nstages: {{50%: {{b: 1}}}}"
    train = load(SOURCES + text).train
    step = next(step for step in itertools.count() if train.trace(step, 0).source == "b")
    assert sizes_of(train) == [first] * step + [second] * (steps - step)
    assert abs(step - steps * second / (first + second)) <= 2  # where the halves are equal


def test_sizes_in_tokens_and_pieces_by_share(load):
    rest = f"{SOURCES}tokens: 8K\nevals: {{held: {{path: c.h5}}}}\n"
    config = load(rest + "batch_size: {0: 16 tokens, 2K: 0.2K}\npiece_length: {0%: 2, 10%: 4}")
    plain = load(rest + "batch_size: {0: 4, 125: 50}\npiece_length: {0: 2, 50: 4}")
    assert config.train.state(155) | {"budget": "{}"} == plain.train.state(155)
    assert config.evals["held"][0]["tokens"].shape == (50, 4)
    assert pickle.loads(pickle.dumps(config.train)).state(9) == config.train.state(9)


def test_a_size_that_is_no_whole_number_of_rows(load):
    with pytest.raises(ValueError, match=":3: batch_size.*no whole number of rows of 4") as error:
        load(SOURCES + "batch_size: 30 tokens")
    sizes = re.findall("`(.*?)`", str(error.value))
    assert [load(f"{SOURCES}batch_size: {size}").train.position(1) for size in sizes] == [7, 8]


@pytest.mark.parametrize("key", ["batch_size", "piece_length"])
@pytest.mark.parametrize(
    ("old", "new", "step"),
    [
        ("tokens: 8K", "tokens: 12K", 600),
        ("tokens: 8K", "tokens: 6K", 450),
        ("steps: 700", "steps: 900", 600),
    ],
)
def test_a_changed_budget_says_which_sizes_to_pin(load, key, old, new, step):
    text = f"{SOURCES}{key}: {{0: 2, 50%: 4}}\nstages: {{25%: {{b: 1}}}}\n"
    text += "batch_size: 2\n" * (key != "batch_size")
    state = load(text + old).train.state(step)
    with pytest.raises(jd.ResumeError, match=f"To pin the past.*{key} `50%:`") as error:
        load(text + new).train.check(state)
    for share, pinned in re.findall("`(.*?)` as `(.*?)`", str(error.value)):
        text = text.replace(share, pinned)
    assert load(text + new).train.check(state) == step


def test_a_future_size_moves_and_an_edited_one_is_not_blamed_on_the_budget(load):
    text = SOURCES + "batch_size: {0: 2, 50%: 4}\ntokens: "
    state, longer = load(text + "8K").train.state(400), load(text + "16K").train
    assert longer.check(state) == 400 and sizes_of(longer).index(4) == 1000
    with pytest.raises(jd.ResumeError, match="Keep the past sizes"):
        load(text.replace("0: 2", "0: 3") + "16K").train.check(state)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{0: 2, 50%: 4}", "batch_size.50%: A share of the run needs the run's length"),
        ("{1K: 2}", "batch_size: it must say what holds from step 0"),
        ("{0: 2, 125: 3, 1K: 4}", "batch_size.1K: duplicate key: step 125"),
        ("{0: 2, soon: 4}", "batch_size.soon: it must be a whole number of steps"),
        ("'8'", "whole number of rows, or of tokens"),
        ("5%", "whole number of rows, or of tokens"),
        ("0K", "whole number of rows, or of tokens"),
        ("{0: 8, 50%: 1, 500: 80}\nsteps: 1000", "batch_size.50%: no step is at this share"),
    ],
)
def test_errors(load, text, message):
    with pytest.raises(ValueError, match=f":3: .*{message}"):
        load(f"{SOURCES}batch_size: {text}")

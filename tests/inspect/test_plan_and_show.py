"""`show`, `plan` and reprs, as in a notebook."""

import json

import grain
import pytest

import jaxlm_data as jd
from tests.helpers import ROOT, counting, h5


def test_plan_and_show_take_batches_as_they_take_a_config(tmp_path):
    h5(tmp_path / "a.h5", [*b"Hello, world", 256] * 30)
    (tmp_path / "run.yaml").write_text(
        "length: 8\nbatch_size: 2\nsteps: 50\ntokenizer: bytes\nstages: {20: {web: 1}}\nsources:\n"
        "  code: {path: a.h5, eos_id: 256, weight: 1, rows: examples, long: truncate,\n"
        "         subset: 0-0.5}\n"
        "  web: {weight: 2, sources: {de: {path: a.h5, weight: 1}, en: {path: a.h5, weight: 1}}}\n"
    )
    config = jd.load_config(tmp_path / "run.yaml")
    assert jd.plan(config.train, hosts=3) == jd.plan(config, hosts=3)
    assert list(jd.plan(config.train)["sources"]) == ["code", "web/de", "web/en"]
    shown = jd.show(config.train, 1, tokenizer="bytes")
    assert shown == jd.show(config, 1) != jd.show(config.train, 1)
    half = jd.show(config.train.shard(1, 2), 1, tokenizer="bytes")
    assert half.replace("row 0", "row 1") == jd.show(config, 1, 1)
    with pytest.raises(TypeError, match=r"give jd.Batches\(rows, size\)"):
        jd.show(config.train.rows, 0)


def test_a_run_without_a_mixture_and_with_another_tokenizer(tmp_path):
    jd.prepare(
        [{"prompt": "Q", "chosen": "yes", "rejected": "no"}],
        tmp_path / "p",
        "bytes",
        task="preference",
    )
    sides = {
        n: jd.Examples(jd.Corpus(tmp_path / "p" / n), 5, pad="left") for n in ("chosen", "rejected")
    }
    train = jd.Batches(jd.Zip(**sides).shuffle(0).repeat(), 1, steps=3)
    assert jd.show(train, 0).splitlines()[4:] == [
        "  chosen:",
        "  | ⟦padding: 1⟧Qyes",
        "  rejected:",
        "  | ⟦padding: 2⟧Qno",
    ]
    report = jd.plan(train, tokenizer=jd.Characters("ab"))
    assert report["warnings"] == ["Source 'rows' has the tokenizer bytes, not characters."]
    source = report["sources"]["rows"]
    assert (source["kind"], source["tokens"], source["epochs"]) == ("Zip", 9, 3)
    assert not jd.plan(train, tokenizer="bytes")["warnings"]


def large(last=1):
    sources = {f"source{i}": jd.Windows(counting(99), 4).shuffle(i) for i in range(100)}
    weights = dict.fromkeys(sources, 1)
    stages = {row: weights | {"source99": row + last} for row in range(10, 500, 10)}
    skips = [range(step, step + 1) for step in range(0, 900, 3)]
    return jd.Batches(jd.Mixture(sources, weights, stages_by_row=stages), 8, steps=999, skip=skips)


def test_reprs_are_short_and_still_tell_sources_apart():
    corpus = counting(99)
    rows = jd.Windows(corpus, 4, overlap=1).shuffle(0)
    assert str(repr(jd.Batches(rows, 8))) == (
        f"Batches(Windows({corpus!r}, length=4, overlap=1).shuffle(0), size=8, steps=5)"
    )
    assert "stages={0: [0.125, 0.875]}" in repr(jd.Mixture([rows, rows], [1, 7]))
    first, again, other = (json.dumps(repr(large(last))) for last in (1, 1, 2))
    assert len(first) < 400 and "100 sources" in first and first == again != other


class Wrapped(jd.Transform):
    def apply(self, rows, keys):
        return rows

    def __repr__(self):
        return f"Wrapped({self.parent!r})"


def loader(source):
    sampler = grain.samplers.IndexSampler(9, grain.sharding.NoSharding(), num_epochs=1)
    return iter(grain.DataLoader(data_source=source, sampler=sampler))


def test_a_state_of_grains_data_loader_restores_and_an_older_one_is_carried_over():
    from tests.releases.test_first_release import pipeline

    released = (ROOT / "tests/stored/repr.txt").read_text().strip().replace("ROOT", str(ROOT))
    for source in (pipeline(), Wrapped(pipeline().rows)):
        first = loader(source)
        next(first)
        saved = first.get_state()
        wanted = next(first)["tokens"].tolist()
        assert type(repr(source)) is str and len(repr(source)) < len(released) / 3
        second = loader(source)
        second.set_state(saved)
        assert next(second)["tokens"].tolist() == wanted

        state = json.loads(saved) | {"data_source": released}
        with pytest.raises(ValueError, match="does not match"):
            loader(source).set_state(json.dumps(state).encode())
        state["data_source"] = repr(source)  # the step in CHANGELOG.md
        third = loader(source)
        third.set_state(json.dumps(state).encode())
        assert next(third)["tokens"].tolist() == wanted

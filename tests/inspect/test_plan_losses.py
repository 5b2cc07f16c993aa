"""`plan` reports what dropping, truncation, subsets and exclusions take away."""

import json
import pickle

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import documents

SIZES = [9, 99] * 50
CORPUS = jd.Corpus.from_documents(documents(SIZES))


def source_of(rows):
    report = jd.plan(jd.Batches(rows, 5))
    return report["sources"]["rows"], report


@pytest.mark.parametrize(
    ("rows", "dropped", "truncated"),
    [
        (jd.Packed(CORPUS, 16), 0, 0),
        (jd.Packed(CORPUS, 16, long="drop").shuffle(0), 50 * 99, 0),
        (jd.Packed(CORPUS, 16, long="truncate").repeat(2), 0, 50 * 82),
        (jd.Packed(CORPUS, 128, min_length=10), 50 * 9, 0),
        (jd.Examples(CORPUS, 16, long="drop").map(dict), 50 * 99, 0),
        (jd.Examples(CORPUS, 16, long="truncate").subset("0-0.5"), 0, 25 * 82),
        (jd.Pairs(CORPUS, CORPUS, 16, 128), 0, 50 * 83),
        (jd.Zip(a=jd.Examples(CORPUS, 16, long="truncate").subset("0-0.1")), 0, 5 * 82),
        (
            jd.Zip(a=jd.Examples(CORPUS, 16, long="drop"), b=jd.Examples(CORPUS, 128)),
            2 * 50 * 99,
            0,
        ),
    ],
)
def test_dropped_and_truncated_tokens(rows, dropped, truncated):
    source, report = source_of(rows)
    assert (source["dropped_tokens"], source["truncated_tokens"]) == (dropped, truncated)
    share = (dropped + truncated) / source["tokens"]
    warning = f"Source 'rows' leaves out {share:.0%} of its tokens: {dropped:,} in dropped"
    assert [text.startswith(warning) for text in report["warnings"]] == [True] * bool(share)
    text = str(report)
    assert ("dropped tokens" in text, "truncated tokens" in text) == (dropped > 0, truncated > 0)


def test_documents_that_truncation_leaves_with_nothing_scored():
    masks = [[0] * prompt + [1] * 2 for prompt in (1, 4, 5, 6, 9)]
    corpus = jd.Corpus.from_documents(documents([*map(len, masks)]), loss_mask=masks)
    cut, packed = (kind(corpus, 4, long="truncate") for kind in (jd.Examples, jd.Packed))
    assert cut.stats.unscored_documents == packed.stats.unscored_documents == 3
    counts = {
        cut.shuffle(0): 3,
        packed: 3,
        jd.Examples(corpus, 4, long="truncate", keep="tail"): 0,
        jd.Examples(corpus, 4, long="drop"): 0,
        jd.Pairs(corpus, corpus, 4, 4): 3,
        jd.Pairs(corpus, corpus, 4, 4, target_suffix=[1]): 0,
        jd.Zip(a=cut, b=jd.Examples(corpus, 7, long="drop")): 2,
    }
    for rows, count in counts.items():
        source, report = source_of(rows)
        assert source["unscored_documents"] == count
        assert ("unscored documents" in str(report)) == bool(count)
        assert (f"nothing left to score in {count} " in str(report)) == bool(count)


def test_the_report_prints_as_the_command_does_and_is_still_a_dict(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.arange(99))
    config = tmp_path / "run.yaml"
    config.write_text("{length: 4, batch_size: 2, sources: {a: {path: a.npy}}}")
    assert main(["plan", str(config), "--hosts", "2"]) == 0
    report = jd.plan(config, hosts=2)
    assert capsys.readouterr().out == f"{report}\n" == f"{pickle.loads(pickle.dumps(report))!r}\n"
    assert "among 2 hosts" in str(report) and json.loads(json.dumps(report)) == report
    del report["sources"]
    assert repr(report) == repr(dict(report))


def test_a_small_loss_is_counted_without_a_warning():
    source, report = source_of(jd.Examples(CORPUS, 97, long="truncate"))
    assert source["truncated_tokens"] == 50 and not report["warnings"]


@pytest.mark.parametrize(
    "rows",
    [
        jd.Windows(CORPUS, 4),
        jd.Windows(CORPUS, 4).shuffle(0),
        jd.Windows(CORPUS, 4).map(dict),
        jd.Packed(CORPUS, 4),
        jd.Examples(CORPUS, 128),
    ],
)
def test_a_tenth_of_the_rows_has_a_tenth_of_the_tokens(rows):
    source, _ = source_of(rows.subset("0-0.1").shuffle(0).repeat(3))
    assert source["tokens"] == pytest.approx(sum(SIZES) / 10, rel=0.02) and source["epochs"] == 3


@pytest.mark.parametrize(
    "rows",
    [
        jd.Windows(CORPUS, 6, targets=False),
        jd.Packed(CORPUS, 16, long="drop"),  # which has dropped some that are excluded
        jd.Examples(CORPUS, 16, long="truncate").subset("0-0.5"),
        jd.Examples(CORPUS.drop(range(10)), 128),
    ],
)
def test_exclusions_are_subtracted_from_their_step_on(rows):
    other, epoch = rows.map(dict), 2 * len(rows)  # in steps
    mixture = jd.Mixture({"a": rows.shuffle(0), "b": other}, {"a": 1, "b": 1})
    exclude = {epoch: {"a": range(0, 100, 3)}, 2 * epoch: {"a": [1, 2, 4]}}
    train = jd.Batches(mixture, 1, steps=3 * epoch, exclude=exclude)
    report, whole = jd.plan(train), jd.plan(jd.Batches(mixture, 1, steps=3 * epoch))
    scored = sum(int(train[step]["mask"].sum()) for step in range(len(train)))
    assert report["scored_tokens"] == pytest.approx(scored, abs=1) and scored < whole["real_tokens"]
    assert report["excluded_tokens"] == pytest.approx(whole["real_tokens"] - scored, abs=1)
    assert report["sources"]["b"]["excluded_tokens"] == whole["excluded_tokens"] == 0
    assert "excluded tokens" in str(report)


def test_one_excluded_document_shows_in_a_source_too_large_to_follow():
    corpus = jd.Corpus.from_documents(np.ones((50_000, 10), int))
    rows = jd.Windows(corpus, 2, targets=False).shuffle(0)
    assert jd.plan(jd.Batches(rows, 1000, exclude={0: [7]}))["excluded_tokens"] == 10


def test_epochs_count_passes_over_the_data_wherever_the_repeat_is():
    rows = jd.Examples(CORPUS, 128)
    assert source_of(rows.repeat(10).subset("0-0.5"))[0]["epochs"] == 5
    assert source_of(jd.Zip(a=rows.repeat(10), b=rows.repeat(10)))[0]["epochs"] == 10


def test_a_mixture_that_is_cut_is_counted_row_by_row():
    rows = jd.Examples(CORPUS, 128)
    halved = jd.Mixture({"a": rows, "b": rows}, order="concat").subset("0.5-1").repeat(3)
    report = jd.plan(jd.Batches(halved, 5))
    assert [source["epochs"] for source in report["sources"].values()] == [0, 3]
    assert report["warnings"] == ["Source 'a' is never drawn."]


def test_what_cannot_be_known_is_none():
    rows = jd.Examples(CORPUS, 128)
    mixed = jd.Zip(a=jd.Mixture({"x": rows, "y": rows}), b=jd.Mixture({"u": rows, "v": rows}))
    report = jd.plan(jd.Batches(mixed, 5))
    assert (report["rows"], report["tokens"], report["real_tokens"]) == (200, 200 * 256, None)
    assert [source["epochs"] for source in report["sources"].values()] == [1] * 4
    source, report = source_of([{"tokens": [1, 2], "mask": [1, 1]}] * 5)
    assert source["tokens"] is source["dropped_tokens"] is None
    assert "5 rows, 10 tokens" in str(report)


def test_a_joined_text_without_a_prefix_does_not_score_its_first_token():
    train = jd.Batches(jd.Pairs(CORPUS, CORPUS, 128, 128), 5)
    scored = sum(int(train[step]["mask"].sum()) for step in range(len(train)))
    assert jd.plan(train)["scored_tokens"] == scored

    class Joined(jd.SpanRows):  # as Megatron's samples are
        def __init__(self):
            columns = {name: name for name in ("tokens", "targets", "mask")}
            self.layouts = [jd.Layout(CORPUS, 8, columns, joined=True)]

        def __len__(self):
            return 10

        def spans(self, indices, epochs):
            return jd.Spans(8 * indices, 8 * indices + 9)

    assert jd.plan(jd.Batches(Joined(), 5))["scored_tokens"] == 80

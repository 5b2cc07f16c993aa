"""`plan` reports what dropping, truncation, subsets and exclusions take away."""

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.cli.tables import report_text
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
    text = report_text(report, None)
    assert ("dropped tokens" in text, "truncated tokens" in text) == (dropped > 0, truncated > 0)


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
    assert "excluded tokens" in report_text(report, None)


def test_one_excluded_document_shows_in_a_source_too_large_to_follow():
    corpus = jd.Corpus.from_documents(np.ones((50_000, 10), int))
    rows = jd.Windows(corpus, 2, targets=False).shuffle(0)
    assert jd.plan(jd.Batches(rows, 1000, exclude={0: [7]}))["excluded_tokens"] == 10

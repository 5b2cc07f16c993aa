"""What a state knows of the data: every edit is refused in words, and every true copy resumes."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.corpus import content, documents
from jaxlm_data.jobs import output
from tests.core.test_crc import plain_crc
from tests.helpers import ROOT, as_released, assert_same, megatron

LENGTHS = np.random.default_rng(0).integers(50, 150, 3000)
TOKENS = np.random.default_rng(1).integers(1, 5000, LENGTHS.sum())
ENDS = LENGTHS.cumsum()
TOKENS[ENDS - 1] = 0
UNSAMPLED = 20  # a document that lies between the first two sampled spans


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cut(tokens=TOKENS, ends=ENDS):
    return np.split(tokens, ends[:-1])


def in_memory(tokens=TOKENS, ends=ENDS, **columns):
    others = {name: cut(values, ends) for name, values in columns.items()}
    return jd.Corpus.from_documents(cut(tokens, ends), **others)


def written(source, folder, format="hdf5", shard_size=0.2, **options):
    jd.write(source, folder, format, shard_size=shard_size, **options)
    return jd.Corpus(folder) if isinstance(source, jd.Corpus) else jd.Samples(folder)


def edited(document=UNSAMPLED, values=TOKENS):
    values = values.copy()
    values[ENDS[document] - 9] ^= 1
    return values


def with_a_moved_end():
    tokens, ends = TOKENS.copy(), ENDS.copy()
    ends[UNSAMPLED] -= 1
    tokens[ends[UNSAMPLED] - 1 : ends[UNSAMPLED] + 1] = 0, 7
    return tokens, ends


def windows(corpus, **options):
    return jd.Windows(corpus, 64, **options).shuffle(0)


def resumes(old, new):
    return jd.Batches(new, 2).check(jd.Batches(old, 2).state(5)) == 5


def refusal(old, new):
    with pytest.raises(jd.ResumeError) as error:
        resumes(old, new)
    assert not re.search("[0-9a-f]{8}", str(error.value))
    return str(error.value)


def only_the_sample_misses(old, new):
    return jd.Batches(new, 2).check(as_released(jd.Batches(old, 2).state(5))) == 5


VIEWS = {
    "whole": lambda corpus: corpus,
    "split": lambda corpus: corpus.split(9, 1)[0],
    "subset": lambda corpus: corpus.subset("0.5-0.7,0-0.4"),
    "select": lambda corpus: corpus.select(np.arange(0, 2900, 2)),
    "drop": lambda corpus: corpus.drop([2999]),
    "shuffle": lambda corpus: corpus.shuffle(1),
    "stacked": lambda corpus: corpus.split(9, 1)[0].drop([3]).shuffle(1),
}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    return {
        "old": written(in_memory(), folder / "old"),
        "recut": written(in_memory(), folder / "recut", "array_record", 0.07, compress=True),
        "edited early": written(in_memory(edited()), folder / "early"),
        "edited late": written(in_memory(edited(2999)), folder / "late"),
    }


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_known_by_just_the_tokens_that_it_shows(copies, name):
    rows = {key: windows(VIEWS[name](corpus)) for key, corpus in copies.items()}
    assert resumes(rows["old"], rows["recut"])
    assert resumes(rows["old"], windows(VIEWS[name](in_memory())))
    assert "has other content in its tokens," in refusal(rows["old"], rows["edited early"])
    if name in ("whole", "shuffle"):
        assert "other content" in refusal(rows["old"], rows["edited late"])
    else:
        assert resumes(rows["old"], rows["edited late"])


def test_copies_that_resume(copies):
    old = copies["old"]
    for i, part in enumerate(old.split(1, 2)):
        written(part, f"part{i}", ["hdf5", "array_record"][i])
    np.save("flat.npy", TOKENS)
    written(old, "before")
    for new in (
        jd.Corpus(["part0", "part1"]),
        jd.Corpus(old.files),
        jd.Corpus("flat.npy", eos_id=0),
        jd.Corpus("before/*.h5", ignore=["manifest.json"]),
    ):
        for kind in (windows, lambda corpus: jd.Packed(corpus, 128)):
            assert resumes(kind(old), kind(new)) and resumes(kind(new), kind(old))
    view = old.subset("0.5-0.7,0-0.4")
    assert resumes(jd.Packed(view, 128), jd.Packed(written(view, "view"), 128))
    assert resumes(windows(old.shuffle(1)), windows(old.select(old.shuffle(1).document_ids)))
    assert only_the_sample_misses(windows(old), windows(copies["edited early"]))
    assert "other content" in refusal(
        windows(old), windows(jd.Corpus(copies["edited early"].files))
    )


@pytest.mark.parametrize("name", ["pages", "chats"])
def test_a_folder_of_version_1_and_its_upgraded_copy(name):
    old = jd.Corpus(ROOT / "tests/releases/25369c0/folders" / name)
    old, new = (jd.Windows(each, 8, segments=True) for each in (old, written(old, "new")))
    assert resumes(old, new) and resumes(new, old)


@settings(max_examples=20)
@given(st.data())
def test_the_digest_is_the_crc_of_a_view(tmp_path_factory, data):
    tokens, stride = np.arange(150), data.draw(st.integers(1, 60))
    with pytest.MonkeyPatch.context() as patch:
        for module in (content, output):
            patch.setattr(module, "CONTENT_STRIDE", stride)
        patch.setattr(content, "_MOST_READ", 4 * (stride - 1))  # so that the marks must be used
        whole = jd.Corpus.from_documents(np.split(tokens, [7, 7, 50]))
        corpus = written(whole, tmp_path_factory.mktemp("crc"), shard_size=6e-5)
        a, b, c, d = sorted(data.draw(st.sets(st.integers(0, 100), min_size=4, max_size=4)))
        view = corpus.subset(f"{c / 100}-{d / 100},{a / 100}-{b / 100}")
        (described,) = json.loads(jd.Batches(jd.Windows(view, 1), 1).state(1)["rows"])[
            "data in full"
        ]
    assert described["content"] == {"tokens": f"{plain_crc(view[:].astype('<i4').tobytes()):08x}"}


def test_a_selection_that_would_take_much_reading_goes_by_its_whole_corpus(copies, monkeypatch):
    monkeypatch.setattr(content, "_MOST_READ", 10)
    old, new = (copies[name] for name in ("old", "edited early"))
    assert "other content" in refusal(windows(old.shuffle(2)), windows(new.shuffle(2)))
    grown = jd.Corpus([*old.files, *copies["recut"].files], sort=False)
    old, new, grown, recut = (
        windows(each.select(np.arange(0, 2800, 2))) for each in (old, new, grown, copies["recut"])
    )
    assert "other content in the tokens of the corpus that it is a view of" in refusal(old, new)
    assert resumes(old, grown) and resumes(old, recut)


def test_only_the_columns_that_are_read_count():
    labels, mask = TOKENS % 7, TOKENS % 2
    old = written(in_memory(labels=labels, loss_mask=mask), "old")
    new = written(in_memory(labels=edited(values=labels), loss_mask=mask), "new")
    masked = written(in_memory(labels=labels, loss_mask=edited(values=mask)), "masked")
    assert "other content in its labels," in refusal(windows(old), windows(new))
    assert "other content in its loss_mask," in refusal(windows(old), windows(masked))
    assert resumes(windows(old, targets=False), windows(new, targets=False))
    bare = jd.Corpus("masked", ignore=["labels", "loss_mask"])
    assert resumes(windows(in_memory()), windows(bare))
    assert "other columns (labels, loss_mask, tokens in the state, tokens now)" in refusal(
        windows(old), windows(bare)
    )
    by_key = jd.Corpus("old", key="labels", ignore=["labels", "loss_mask"])
    assert resumes(windows(in_memory(labels)), windows(by_key))


def test_stored_rows():
    old = written(jd.Windows(in_memory(), 64), "old", shard_size=1, inverted_mask=True)
    assert resumes(old, written(old, "converted", "array_record", 0.5))
    new = written(jd.Windows(in_memory(edited()), 64), "new")
    assert only_the_sample_misses(old, new)
    assert "other content in its tokens and targets," in refusal(old, new)
    assert "and fewer rows (4," in refusal(old, jd.Samples("old/shard-00000*.h5"))


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows | {"targets": rows["tokens"]},
        lambda rows: rows | {"targets": np.where(rows["tokens"] % 2, -100, rows["targets"])},
    ],
)
def test_a_copy_of_stored_rows_that_reading_changes(change):
    old = written(jd.Windows(in_memory().subset("0-0.1"), 64).map(change), "old")
    assert resumes(old, written(old, "copy"))
    flipped = jd.Samples("copy", inverted_mask=True)
    assert resumes(flipped, written(flipped, "flipped"))


class Heads(jd.SpanRows):
    def __len__(self):
        return 100

    def spans(self, indices, epochs):
        start, stop = self.corpus.document_bounds(indices)
        return jd.Spans(start, np.minimum(stop, start + self.length))


KINDS = {
    "Packed": lambda corpus: jd.Packed(corpus, 128),
    "Examples": lambda corpus: jd.Examples(corpus, 200),
    "Pairs": lambda corpus: jd.Pairs(corpus, corpus, 200, 200),
    "segments": lambda corpus: windows(corpus, segments=True),
    "shuffled documents": lambda corpus: windows(corpus.shuffle(0)),
    "a subset": lambda corpus: jd.Packed(corpus.subset("0-0.9"), 128),
    "a user's": lambda corpus: Heads(corpus, 200),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["npy", "megatron"])
def test_one_moved_end_in_foreign_files(kind, format):
    def rows(name, tokens, ends):
        if format == "npy":
            np.save(name, tokens)
            return KINDS[kind](jd.Corpus(f"{name}.npy", eos_id=0))
        megatron(name, [[each] for each in cut(tokens, ends)])
        return KINDS[kind](jd.Corpus(f"{name}.bin"))

    old, new = rows("old", TOKENS, ENDS), rows("new", *with_a_moved_end())
    assert re.search("has other document ends.*same eos_id", refusal(old, new))
    assert resumes(old, rows("new", TOKENS, ENDS))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_is_the_same_with_a_warm_cache(kind):
    np.save("a.npy", np.tile(np.uint8([1, 2, 0]), 200_000))
    cold, warm = (jd.Batches(KINDS[kind](jd.Corpus("a.npy", eos_id=0)), 2).state(5) for _ in "ab")
    assert cold == warm and re.search('"ends"|"recipe"', warm["rows"])


def test_one_moved_end_of_a_sequence_in_megatrons_order():
    def rows(name, ends):
        megatron(name, [cut(TOKENS, ends)])
        return jd.from_megatron(name, 64, samples=(100, 0, 0), split="1,0,0")[0]

    old, new = rows("old", ENDS), rows("new", with_a_moved_end()[1] + (np.arange(3000) == 21))
    assert "has sequences of other lengths," in refusal(old, new)
    assert resumes(old, rows("again", ENDS))


def test_ends_that_change_no_row_do_not_count():
    moved = in_memory(ends=with_a_moved_end()[1])
    assert resumes(windows(in_memory()), windows(moved))
    with_empty = in_memory(ends=np.insert(ENDS, 5, ENDS[5]))
    old, new = (windows(each, segments=True) for each in (in_memory(), with_empty))
    assert resumes(old, new)
    assert_same(old.take(range(len(old))), new.take(range(len(old))))


def test_no_state_scans_for_documents_that_the_run_does_not_use(monkeypatch):
    np.save("a.npy", TOKENS)
    monkeypatch.delattr(documents, "_scan_for_ends")
    assert resumes(*(windows(jd.Corpus("a.npy", eos_id=0)) for _ in range(2)))


def test_a_warm_start_does_not_hash_the_ends_again(monkeypatch):
    np.save("a.npy", np.tile(np.uint8([1, 2, 0]), 200_000))
    old, new = (jd.Packed(jd.Corpus("a.npy", eos_id=0), 16) for _ in range(2))
    state = jd.Batches(old, 2).state(5)
    monkeypatch.delattr(content, "hashlib")
    assert jd.Batches(new, 2).state(5) == state


def goes_on_after(message, old, new):
    """Follows the advice to make the change as a later phase."""
    earlier = jd.Batches(old, 2)
    later = jd.Batches(new, 2, after=earlier.seen(state := earlier.state(5)))
    return "after=earlier.seen(state)" in message and later.check(state) == 5


@pytest.mark.parametrize("view", ["whole", "shuffle"])
def test_new_shards(copies, view):
    old, more = copies["old"], written(in_memory().subset("0-0.1"), "more")
    grown = jd.Corpus([*old.files, *more.files], sort=False)
    message = refusal(*(windows(VIEWS[view](each)) for each in (old, grown)))
    assert (
        f"has more shards ({len(old.files)} in the state, {len(grown.files)} now) and more "
        f"documents (3,000 in the state, {grown.num_documents:,} now) and more tokens "
        f"({len(old):,} in the state, {len(grown):,} now), which"
    ) in message
    assert "list the old ones" in message
    assert resumes(windows(VIEWS[view](old)), windows(VIEWS[view](jd.Corpus(old.files))))
    assert goes_on_after(message, *(windows(VIEWS[view](each)) for each in (old, grown)))


def test_a_lost_shard_and_an_edit(copies):
    old = windows(copies["old"])
    for new, words in [
        (jd.Corpus(copies["old"].files[1:]), "has fewer shards .* fewer documents .* fewer tokens"),
        (copies["edited early"], "has other content"),
    ]:
        message = refusal(old, windows(new))
        assert re.search(f"{words}.*Restore the files", message)
        assert resumes(old, windows(copies["recut"])) and goes_on_after(message, old, windows(new))


def test_another_selection(copies):
    corpus = copies["old"]
    old = windows(corpus.shuffle(0))
    assert "has another selection of documents," in refusal(old, windows(corpus.shuffle(1)))
    message = refusal(old, windows(corpus.drop([7]).shuffle(0)))
    assert re.search("fewer documents .* another selection.*exclude=\\{5: documents", message)
    assert jd.Batches(old, 2, exclude={5: [7]}).check(jd.Batches(old, 2).state(5)) == 5


def test_no_setting_is_shown_as_two_hashes():
    class Hashed(jd.Transform):
        def apply(self, rows, keys):
            return rows

        def settings(self):
            return {"table": f"{self.seed}abcdef" * 4}

    rows = windows(in_memory())
    assert "table of Hashed is not the same" in refusal(Hashed(rows, 0), Hashed(rows, 1))
    old, new = (jd.Batches(rows, 2, exclude={0: [number]}) for number in (1, 2))
    with pytest.raises(jd.ResumeError, match=r"same in the state as now \(other documents are exc"):
        new.check(old.state(5))
    sides = [jd.Examples(in_memory(ends=ends), 200) for ends in (ENDS, np.insert(ENDS, 5, ENDS[5]))]
    assert "more documents (3,000 in the state, 3,001 now)" in refusal(*sides)

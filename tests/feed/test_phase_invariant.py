"""Through any chain of phases, each token of a source's epoch is scored exactly once.

Each token's id is its place, so a batch itself says what it has scored. `Ledger` is the plain loop:
it keeps a set for each source, and knows an epoch only by reading all of a source's rows.
"""

import itertools
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd

SHARDS, SOURCE_IDS = 3, 10_000


class Heads(jd.SpanRows):
    """A user's kind with arguments of its own: each row is the start of one document."""

    def __init__(self, slots, *, of):
        super().__init__(of, slots, segments=True)

    def __len__(self):
        return self.corpus.num_documents

    def spans(self, indices, epochs):
        start, stop = self.corpus.document_bounds(indices)
        return jd.Spans(start, np.minimum(stop, start + self.length + 1))


class Reversed(jd.IndexRows):
    def to_parent(self, indices, epochs):
        return len(self) - 1 - indices, epochs


def usual_columns(batch):
    return {name: batch[name] for name in ("tokens", "targets", "mask")}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """For each of three sources, three shards: ours, ArrayRecord, and a foreign file."""
    root, rng, made = tmp_path_factory.mktemp("phases"), random.Random(0), {}
    for source, shard in itertools.product(range(3), range(SHARDS)):
        at, documents = (source + 1) * SOURCE_IDS + 1000 * shard, []
        for _ in range(rng.randint(4, 9)):
            size = rng.choice([1, 2, 3, 5, 8, 13, 30])
            documents.append(np.arange(at, at := at + size))
        path = root / f"{source}-{shard}"
        if shard == 2:
            pyarrow = pytest.importorskip("pyarrow")
            parquet = pytest.importorskip("pyarrow.parquet")
            parquet.write_table(pyarrow.table({"input_ids": documents}), f"{path}.parquet")
            path = f"{path}.parquet"
        else:
            jd.write(jd.Corpus.from_documents(documents), path, ["hdf5", "array_record"][shard])
        made[source, shard] = str(path), documents
    return made


def draw_source(rng, shards, number, length):
    """Returns one epoch's rows, whether a document's first token is a target, and the corpus."""
    chosen = [0, *rng.sample(range(1, SHARDS), rng.randrange(SHARDS))]
    rng.shuffle(chosen)
    corpus = jd.Corpus([shards[number, shard][0] for shard in chosen], sort=False)
    for view in rng.sample(["drop", "shuffle", "split", "", "", ""], 2):
        if view == "drop" and corpus.num_documents > 2:
            corpus = corpus.drop(rng.sample(range(corpus.num_documents), 2))
        elif view == "shuffle":
            corpus = corpus.shuffle(rng.randrange(3))
        elif view == "split" and corpus.num_documents > 2:
            corpus = corpus.split(1, 1)[rng.randrange(2)]
    kind = rng.choice(["windows", "windows", "segments", "packed", "examples", "own"])
    if kind == "packed":
        long = rng.choice(["fold", "fold", "drop", "truncate"])
        rows = jd.Packed(corpus, length, long=long, min_length=rng.choice([2, 4]))
    elif kind == "examples":
        rows = jd.Examples(corpus, length, long=rng.choice(["drop", "truncate"]))
    elif kind == "own":
        rows = Heads(length, of=corpus)
    else:
        rows = jd.Windows(
            corpus,
            length,
            overlap=rng.choice([0, 0, 1, length - 1]),
            first=rng.choice(["stride", "full"]),
            remainder=rng.choice(["pad", "pad", "drop"]),
            segments=kind == "segments",
        )
    if len(rows) < 3:
        return draw_source(rng, shards, number, length)
    if rng.random() < 0.2:
        rows = rows.shuffle(5).subset("0-0.7")
    if rng.random() < 0.2:
        rows = jd.NgramFilter(rows)
    rows = rng.choice(
        [rows, Reversed(rows), rows.shuffle(0), rows.shuffle(1), rows.shuffle(0, block=2, window=2)]
    )
    return rows.map(usual_columns), kind == "windows", corpus.whole


def scored_in(batch):
    return [t[m != 0].tolist() for t, m in zip(batch["targets"], batch["mask"], strict=True)]


class Ledger:
    """What one source has given of its current epoch: scored, skipped or blanked."""

    def __init__(self, firsts):
        self.firsts, self.is_finished = firsts, False
        self.epoch, self.given, self.scored, self.optional = 0, set(), set(), set()

    def begin(self, rows, has_firsts):
        self.has_firsts = has_firsts
        self.all = {token for row in scored_in(rows.take(range(len(rows)))) for token in row}

    def check_is_whole(self):
        assert self.is_finished or self.all - self.optional <= self.given, "tokens were lost"

    def add(self, tokens, epoch, scored):
        if epoch != self.epoch:
            self.check_is_whole()
            assert epoch == self.epoch + 1
            self.epoch, self.given, self.scored, self.optional = epoch, set(), set(), set()
        assert len(set(tokens)) == len(tokens) and self.given.isdisjoint(tokens), "a repeat"
        assert self.all >= set(tokens), "tokens that the source leaves out"
        self.given |= set(tokens)
        self.scored |= set(scored)
        self.is_finished = False
        if not self.has_firsts:  # a document's first token was only an input, and is used up
            self.optional = self.firsts


def draw_blend(rng, sources, row):
    """Returns infinite rows, and each source's path in them."""
    if len(sources) == 1 and rng.random() < 0.5:
        return next(iter(sources.values())).repeat()
    sources = {name: rng.choice([rows, rows.repeat()]) for name, rows in sources.items()}
    if len(sources) == 3 and rng.random() < 0.5:
        inner = {name: sources.pop(name) for name in ("1", "2")}
        sources["inner"] = jd.Mixture(inner, {"1": 1, "2": 2})

    def weights():
        return {name: rng.randint(1, 3) for name in sources}

    later = weights()
    if "inner" in later and rng.random() < 0.5:
        later |= {"inner/1": later.pop("inner"), "inner/2": 1}
    stages = {row + 5: rng.choice([later, jd.Ramp(later, 6)])} if rng.random() < 0.5 else None
    order = rng.choice(["even", "random"])
    return jd.Mixture(sources, weights(), stages_by_row=stages, order=order)


def run_chain(seed, shards, folder):
    rng, seen, step, kept, excluded = random.Random(seed), None, 0, {}, {}
    documents = [document for _, some in shards.values() for document in some]
    firsts = {int(document[0]) for document in documents}
    ledgers = {str(number): Ledger(firsts) for number in range(3)}
    length, row = 4, 0
    for _ in range(rng.randint(2, 4)):
        if rng.random() < 0.5:
            length, kept = rng.choice([3, 4, 7, 16]), {}
        names = sorted(rng.sample(list(ledgers), rng.randint(1, 3)))
        for name in names:
            if name not in kept or rng.random() < 0.4:
                kept[name] = draw_source(rng, shards, int(name), length)
            ledgers[name].begin(*kept[name][:2])
        rows = draw_blend(rng, {name: kept[name][0] for name in names}, row)
        stop, options = step + rng.randint(1, 9), {}
        if rng.random() < 0.3:
            options["skip"] = [range(at := rng.randint(step, stop), at + rng.randint(1, 2))]
        if rng.random() < 0.3:
            name, at = rng.choice(names), rng.randint(step, stop - 1)
            number = rng.randrange(kept[name][2].num_documents)
            path = next((leaf for leaf in getattr(rows, "leaves", ()) if leaf[-1] == name), None)
            options["exclude"] = {at: {path: [number]}}
            for token in kept[name][2].document(number).tolist():
                excluded.setdefault(token, at)
        batches = jd.Batches(rows, rng.choice([1, 2, 5]), after=seen, **options)
        if isinstance(rows, jd.Mixture) and rng.random() < 0.3:
            with iter(jd.Loader(batches, start=rng.randint(step, stop), prefetch=0)) as iterator:
                iterator.reweight({name: rng.randint(1, 3) for name in rows.names})
                batches = iterator.batches
        if rng.random() < 0.3:
            batches = pickle.loads(pickle.dumps(batches))

        # Rows between the steps were skipped. `plain` has those too, and excludes nothing.
        delivered = {}
        for each in range(step, stop):
            for i, tokens in enumerate(scored_in(batches[each])):
                delivered[batches.position(each) + i] = each, tokens
        plain = jd.Batches(batches.rows, 1)
        for index in range(row, row := batches.position(stop)):
            values, trace = plain[index], plain.trace(index, 0)
            (tokens,), (at, scored) = scored_in(values), delivered.get(index, (None, []))
            if at is not None:
                pairs = zip(values["tokens"][values["mask"] != 0].tolist(), tokens, strict=True)
                assert scored == [p[1] for p in pairs if all(excluded.get(t, stop) > at for t in p)]
            name = (trace.source or names[0]).rpartition("/")[2]
            assert all(token // SOURCE_IDS - 1 == int(name) for token in tokens)
            ledgers[name].add(tokens, trace.epoch, scored)

        seen, step = batches.seen(stop), stop
        if rng.random() < 0.5:
            seen.save(folder / "seen")
            seen = jd.Seen.load(folder / "seen")
        for path, finished in seen.epochs.items():
            name = names[0] if path == "rows" else path.rpartition("/")[2]
            ledger = ledgers[name]
            corpus = jd.Corpus([shards[int(name), n][0] for n in range(SHARDS)], sort=False)
            own = [d for n in range(SHARDS) for d in shards[int(name), n][1]]
            is_current = finished == ledger.epoch
            if not is_current:
                ledger.check_is_whole()
                ledger.is_finished = True
            counts = [len(ledger.scored.intersection(d.tolist())) * is_current for d in own]
            assert seen.tokens(corpus, source=path).tolist() == counts


@given(seed=st.integers(0, 2**32))
def test_each_token_of_an_epoch_is_scored_once(shards, tmp_path_factory, seed):
    run_chain(seed, shards, tmp_path_factory.mktemp("chain"))


def draw_sources(rng, shards):
    """Deals a corpus's shards and views out to sources of any names, and leaves some out."""
    order = rng.sample(range(SHARDS), SHARDS)
    edge, names, sources = rng.randint(0, SHARDS), rng.sample("abcde", 4), {}
    for chosen in filter(None, (order[:edge], order[edge:])):
        corpus = jd.Corpus([shards[0, shard][0] for shard in chosen], sort=False)
        is_long = corpus.document_lengths > rng.choice([0, 2, 5])
        for mask in (is_long, ~is_long):
            if (corpus.document_lengths[mask] > 1).any() and (not sources or rng.random() < 0.8):
                rows = jd.Packed(corpus.select(mask), 4)
                sources[names.pop()] = rows.shuffle(rng.randrange(2))
    return sources


def regroup(seed, shards):
    rng, seen, got = random.Random(seed), None, []
    for is_last in [False] * rng.randint(1, 3) + [True]:
        rows = jd.Mixture(draw_sources(rng, shards))
        epoch = {token for row in scored_in(rows.take(range(len(rows)))) for token in row}
        if epoch <= set(got):
            continue  # it would begin its second epoch
        batches, start = jd.Batches(rows, 1, after=seen), seen.step if seen else 0
        stop = len(batches) if is_last else rng.randrange(start, len(batches))
        got += [token for step in range(start, stop) for token in scored_in(batches[step])[0]]
        assert len(set(got)) == len(got), "a repeat"
        assert not is_last or epoch <= set(got), "tokens were lost"
        seen = batches.seen(stop)


@given(seed=st.integers(0, 2**32))
def test_sources_may_be_renamed_split_joined_and_brought_back(shards, seed):
    regroup(seed, shards)

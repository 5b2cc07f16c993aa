"""Stores the record of a release: seeded programs over every feature, and what each gave.

    python tools/record_release.py NAME

Run it once, with the release installed or first on PYTHONPATH. It writes tests/releases/NAME, which
tests/releases/test_records.py then holds every later version to. Give each new feature a place in
the programs here.
"""

import contextlib
import gzip
import json
import random
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

import jaxlm_data as jd
from tests.releases import programs

COUNT = 320
LENGTH = 12
WEIGHTS = [1, 2, 3, 7, 0.1, 0.25, 0.3, 1 / 3, 0.999]
ROW_FORMATS = "hdf5", "array_record", "jsonl"
PLAIN = {
    "ended.npy": {"eos_id": 0},
    "long.npy": {"eos_id": 0},
    "chunked.h5": {"eos_id": 0},
    "begun.bin": {"dtype": "uint16", "bos_id": 1},
    "books": {},
    "table.parquet": {},
    "pages": {},
    "pages_zstd": {},
}


def write_folders():
    def text(seed, count, longest):
        documents = programs.made_up(seed, count, longest)
        return ["".join(chr(97 + i % 26) for i in document) for document in documents]

    pages = [{"text": each, "score": i % 10 / 10} for i, each in enumerate(text(6, 120, 45))]
    parts = zip(text(7, 60, 7), text(8, 60, 9), text(9, 60, 9), strict=True)
    answers = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in parts]
    jd.prepare(pages, "pages", "bytes", keep=["score"], shard_size=0.002)
    jd.write(jd.Corpus("pages"), "pages_zstd", compress=True, record_tokens=16)
    jd.prepare(
        answers, "chats", "bytes", task="completion", field="prompt,chosen", to="array_record"
    )
    jd.prepare(answers, "preferences", "bytes", task="preference")
    asked = [
        {"prompt": each["prompt"] * 2, "label": i % 3 > 0, "score": i / 8, "gold": [i, {"a": "b"}]}
        for i, each in enumerate(answers)
    ]
    roles = {"user": ("<", ">"), "assistant": ("[", "]")}
    jd.prepare(asked, "prompts", "bytes", task="prompt", roles=roles, keep="label,score,gold")
    for format in ROW_FORMATS:
        jd.write(jd.Packed(jd.Corpus("pages"), LENGTH).subset("0-0.2"), f"rows_{format}", format)
    sources = {
        "pages": jd.Windows(jd.Corpus("pages"), 5, segments=True).shuffle(0),
        "chats": jd.Packed(jd.Corpus("chats"), 5, long="fold").shuffle(0),
    }
    mixture = jd.Mixture(sources, {"pages": 2, "chats": 1})
    jd.Batches(mixture, 8, skip=[range(2, 4)], exclude={6: {"pages": [3, 17]}}).seen(9).save("seen")
    for folder in list(Path().glob("**/.job")):
        shutil.rmtree(folder)


def call(name, *arguments, **options):
    """Spells a call. The arguments are Python text, and options that are None are left out."""
    given = [f"{key}={value!r}" for key, value in options.items() if value is not None]
    return f"{name}({', '.join([*map(str, arguments), *given])})"


class Code(str):
    def __repr__(self):
        return str(self)


class Drawer(random.Random):
    """Draws the text of one program."""

    def one(self, *choices):
        return self.choice(choices)

    def maybe(self, *choices, chance=0.35):
        return self.choice(choices) if self.random() < chance else None

    def some_seed(self):
        return self.one(0, 1, 2, 1234, 2**40 + 5)

    def corpus(self):
        if self.maybe(True, chance=0.15):
            documents = f"made_up({self.randrange(9)}, 90, 30)"
            masks = Code(f"[[i % 3 > 0 for i in each] for each in {documents}]")
            tags = Code(f"[[i % 5 - 1 for i in each] for each in {documents}]")
            columns = self.one({}, {"loss_mask": masks}, {"labels": tags})
            text = call("jd.Corpus.from_documents", documents, **columns)
        else:
            path = self.one(*PLAIN, "chats")
            text = call("jd.Corpus", repr(path), **PLAIN.get(path, {}))
        views = [
            self.one(".split(7, 2, 1)[0]", ".split(4, 1, by='content')[0]"),
            f".shuffle({self.some_seed()})",
            ".drop([2, 3, 11])",
            ".select([*range(20, 2, -1), 5, 5, *range(8, 24)])",
        ]
        return text + "".join(self.sample(views, self.one(0, 0, 1, 2)))

    def windows(self, **options):
        overlap = self.maybe(1, 5)
        return call(
            "jd.Windows",
            self.corpus() + (self.maybe(".subset('0-0.3,0.55-0.9')") or ""),
            LENGTH,
            overlap=overlap,
            first=overlap and self.maybe("full"),
            remainder=self.maybe("drop"),
            prefix=self.maybe([300]),
            suffix=self.maybe([301, 302], chance=0.15),
            pad_id=self.maybe(299),
            **options,
        )

    def packed(self, **options):
        return call(
            "jd.Packed",
            self.corpus(),
            LENGTH,
            long=self.one("fold", "fold", "drop", "truncate"),
            min_length=self.maybe(4),
            short_prob=self.maybe(0.3),
            max_segments=self.maybe(2),
            seed=self.maybe(5),
            **options,
        )

    def examples(self, **options):
        long, pad = self.one("drop", "truncate"), self.maybe("left")
        return call("jd.Examples", self.corpus(), LENGTH, long=long, pad=pad, **options)

    def segmented(self):
        """Returns rows that have the usual columns with segments, so that any of them mix."""
        rows = self.one(
            lambda: self.windows(segments=True),
            lambda: self.windows(segments=True),
            self.packed,
            self.packed,
            self.examples,
            lambda: call("Heads", self.corpus(), LENGTH, segments=True),
        )()
        wrappers = "jd.NgramFilter({}, count=2)", "Thinned({}, 3)", "{}.map(noised, seed=1)"
        return (self.maybe(*wrappers, chance=0.2) or "{}").format(rows)

    def masked(self, rows, **options):
        options |= {"rate": self.maybe(0.4), "special_ids": self.maybe([0, 1, 256])}
        return call("jd.Masked", rows, mask_id=2, vocab_size=257, seed=self.some_seed(), **options)

    def sides(self):
        view = self.maybe(".shuffle(4)", ".drop([1, 7])") or ""
        return [f"jd.Corpus('preferences/{side}'){view}" for side in ("chosen", "rejected")]

    def pairs(self):
        ends = {"target_prefix": [1], "target_suffix": self.maybe([2]), "keep": self.maybe("tail")}
        return call("jd.Pairs", *self.sides(), 7, 9, input_suffix=self.maybe([2]), **ends)

    def side_by_side(self):
        long = self.one("drop", "truncate")
        a, b = (call("jd.Examples", side, LENGTH, long=long) for side in self.sides())
        zipped = f"jd.Zip(chosen={a}, rejected={b})"
        return zipped if long == "drop" else self.one(zipped, f"Thinned(dict(a={a}, b={b}))")

    def span_corrupted(self):
        options = {"density": self.maybe(0.3, 0.5), "mean_span": self.maybe(1.5, 8)}
        options |= {"seed": self.some_seed(), "prefix": self.maybe([400])}
        return call("jd.SpanCorrupted", self.corpus(), 24, sentinel_id=399, eos_id=1, **options)

    def alone(self):
        """Returns rows of any kind."""
        return self.one(
            self.windows,
            self.segmented,
            self.pairs,
            self.side_by_side,
            self.span_corrupted,
            self.span_corrupted,
            lambda: self.packed(attention_span=True),
            lambda: self.one(self.windows, self.packed)(documents=True),
            lambda: self.masked(self.one(self.windows, self.packed, self.examples)(targets=False)),
            lambda: self.masked(self.pairs(), column="encoder_tokens"),
            lambda: call("jd.RandomWindows", self.corpus(), LENGTH, seed=self.some_seed()),
            *(lambda to=to: f"jd.Samples('rows_{to}')" for to in ROW_FORMATS),
        )()

    def ordered(self, rows):
        if rows.startswith("jd.RandomWindows"):
            return rows
        rows += self.maybe(".subset('0.1-0.4,0.5-1')", ".split(4, 1)[0]", chance=0.2) or ""
        seed = self.some_seed()
        return self.one(
            rows,
            f"{rows}.shuffle({seed})",
            f"{rows}.shuffle({seed})",
            f"{rows}.shuffle({seed}).repeat({self.one(2, 3, '')})",
            f"{rows}.shuffle({seed}, block={self.one(3, 8)}, window={self.one(2, 16)})",
            f"{rows}.sample({seed})",
            f"Rotated({rows}).repeat(2)",
        )

    def weights(self, names):
        choices = self.one(WEIGHTS, WEIGHTS, [1], [1, 3])  # equal weights tie
        return {name: self.choice(choices) for name in names}

    def later_weights(self, names):
        """Returns weights for some of the sources, or for those within the one called "web"."""
        if "web" in names and self.maybe(True, chance=0.6):
            names = [*(name for name in names if name != "web"), "web/en", "web/de"]
        return self.weights(self.sample(names, self.randint(1, len(names))))

    def mixture(self):
        """Returns the lines that make `rows`, and the names that a reweight may have."""
        names = self.sample(["code", "books", "math", "web"], self.randint(2, 4))
        sources = {name: Code(self.ordered(self.segmented())) for name in names}
        by = self.maybe("tokens", chance=0.5)
        if "web" in sources:
            inner = {name: Code(self.ordered(self.segmented())) for name in ("en", "de")}
            nested = call("jd.Mixture", inner, self.weights(inner), order=self.maybe("random"))
            sources["web"] = Code(nested)
        order = self.one(None, None, None, "random", "random", "greedy", "concat")
        options = {"order": order, "weights_by": by, "leaf": self.maybe(True)}
        options["seed"] = self.some_seed() if order == "random" else None
        weights = self.one(
            self.weights(names),
            self.weights(names),
            call("jd.temperature_weights", "sources", self.one(1, 2, 3.3), weights_by=by),
            call("jd.unimax_weights", "sources", self.one(150, 400), 4, weights_by=by),
        )
        if order in ("greedy", "concat") or self.maybe(True, chance=0.15):
            options["size"] = self.one(97, 240, "epoch")
            names = []
        elif self.maybe(True, chance=0.2):
            sources, names = list(sources.values()), []
            weights = self.one(None, list(self.weights(range(len(sources))).values()))
        elif self.maybe(True, chance=0.7):
            stages = {}
            for row in self.sample([9, 40, 77], self.randint(1, 3)):
                later = self.later_weights(names)
                stages[row] = self.one(later, Code(call("jd.Ramp", later, self.one(7, 30, 31))))
            options["stages_by_row"] = stages
        mixture = call("jd.Mixture", "sources", weights, **options)
        return f"sources = {sources}\nrows = {mixture}", names

    def many_sources(self):
        """Past ten, a list's sources and a dict's with the same names take turns differently."""
        sources = "[jd.Windows(jd.Corpus('books'), 12).shuffle(i) for i in range(13)]"
        weights = list(self.weights(range(13)).values())
        if self.maybe(True):
            sources = f"dict(zip(map(str, range(13)), {sources}))"
            weights = {str(i): weight for i, weight in enumerate(weights)}
        return f"rows = {call('jd.Mixture', sources, weights, order=self.maybe('random'))}"

    def other_order(self):
        if self.maybe(True):
            sources = {name: Code(self.windows()) for name in ("a", "b", "c")}
            options = {"interleave": self.one(False, True), "seed": self.some_seed()}
            return call("jd.from_cerebras", sources, self.weights(sources), **options)
        resets = self.maybe(True)
        return call(
            "jd.from_megatron",
            repr(self.one("books", "0.7 books 0.3 wiki", "books wiki", "6 wiki 3 books")),
            LENGTH,
            samples=(self.one(100, 400), 20, 0),
            split=self.one("9,1", "969,300,0"),
            seed=self.maybe(7),
            eod_id=resets and 2,
            eod_mask_loss=resets,
            reset_position_ids=resets,
            add_extra_token=self.maybe(False),
        ) + self.one("[0]", "[0]", "[1]")

    def skips(self):
        return self.maybe([range(2, 4)], [range(1, 2), range(13, 16)], [range(8, 9), range(3, 5)])

    def batches(self, rows, names=()):
        """Returns the lines that make `batches` from `rows`."""
        end = self.one(
            {}, {"steps": self.one(9, 24, 5000, 10**9)}, {"tokens": self.one(1000, "2K")}
        )
        source = self.one(*names).replace("web", "web/de") if names else None
        exclude = {step: self.sample(range(24), 9) for step in self.sample([0, 3, 6], 2)}
        if source:
            exclude = {step: {source: documents} for step, documents in exclude.items()}
        remainder = self.maybe("drop")
        text = call(
            f"{rows}\nbatches = jd.Batches",
            "rows",
            self.one(4, 6, {0: 2, 5: 8}),
            remainder=remainder,
            microbatches=self.maybe(2) if end or remainder else None,
            skip=self.skips(),
            length=self.maybe({0: 4, 6: LENGTH}, {0: 6}, chance=0.15),
            # The release's SpanCorrupted could score its own mark of an excluded token.
            exclude=None if "SpanCorrupted" in rows else self.maybe(exclude),
            **end,
        )
        return text + self.reweights(names)

    def reweights(self, names):
        if not names or self.maybe(True, chance=0.4):
            return ""
        steps = sorted(self.sample(range(8), self.randint(1, 3)))
        return f"\nreweights = { {step: self.later_weights(names) for step in steps} }"

    def later_phase(self):
        """Goes on from the Seen that the release saved, or from one of other rows of its own."""
        rows, after = self.ordered(self.segmented()), "'seen'"
        if self.maybe(True, chance=0.5):
            after = f"jd.Batches({rows}, 3, skip={self.skips() or []}).seen(9)"
            rows = rows.replace(f", {LENGTH}", f", {self.one(5, 4 * LENGTH)}")
        end = self.maybe(40)
        return "batches = " + call("jd.Batches", rows, self.one(1, 4), steps=end, after=Code(after))

    def tuning_rows(self):
        """Returns rows of one example each, in the forms that are used after pretraining."""
        cut = {"long": "truncate", "keep": self.maybe("tail"), "suffix": self.maybe([256], [7, 8])}
        cut |= {"pad": self.maybe("left"), "targets": self.maybe(False)}
        prompts = "jd.Corpus('prompts')" + (self.maybe(".shuffle(3)", ".drop([4, 9])") or "")
        turns = "[('user', 'a' * n), ('assistant', 'b'), ('user', 'c'), ('assistant', 'd')]"
        chats = call(
            "jd.tokenize",
            f"[{{'messages': [dict(role=r, content=c) for r, c in {turns}]}} for n in range(26)]",
            "'bytes'",
            task="chat",
            roles={"user": ("<", ""), "assistant": ("[", "]")},
            train_on=self.one("all", "last"),
        )
        return self.one(
            call("jd.Examples", prompts, LENGTH, columns=self.maybe(["label", "score"]), **cut),
            call("jd.Examples", prompts, LENGTH, columns=["label"], **cut),
            call("jd.Examples", self.one(chats, self.corpus()), LENGTH, **cut),
            self.side_by_side(),
            self.pairs(),
        )

    def tuning(self):
        size = self.one(4, 7)
        rows = self.tuning_rows() + call(
            ".shuffle", self.some_seed(), group=self.maybe(size, chance=0.7)
        )
        options = {"epochs": self.one(1, 3, 50), "remainder": self.maybe("drop")}
        options |= {
            "buckets": self.maybe([4, 6, 8], chance=0.7),
            "skip": self.maybe([range(5, 12)]),
        }
        if self.maybe(True, chance=0.2):
            source = {"path": "prompts", "rows": "examples", "long": "truncate", "keep": "tail"}
            sources = {"a": source | {"columns": ["score"], "group": size}}
            keys = {
                "length": LENGTH,
                "batch_size": size,
                **options,
                "skip": None,
                "sources": sources,
            }
            return f"batches = load({json.dumps(keys)!r}).train"
        after = self.maybe(Code(call("jd.Batches", rows, size, epochs=2) + ".seen(17)"), chance=0.2)
        return "batches = " + call("jd.Batches", rows, size, after=after, **options)

    def source_keys(self):
        path = self.one(*PLAIN, "chats")
        keys = {"path": path, **PLAIN.get(path, {}), "split": {"weights": [9, 1], "part": 0}}
        keys |= self.one(
            {"rows": "windows", "overlap": self.maybe(3)},
            {"rows": "packed", "long": self.one("fold", "drop"), "short_prob": self.maybe(0.5)},
            {"rows": "examples", "long": "truncate"},
        )
        condition = "score > 0.25" if path.startswith("pages") else "length >= 6"
        choices = {"drop": "numbers.txt"}, {"where": condition}, {"shuffle": True}
        keys["documents"] = self.maybe(*choices, {"select": "numbers.txt"})
        order = self.maybe({"block": 4, "window": 2}, {"sample": True}, {"shuffle": False})
        keys |= order or {"seed": self.maybe(9), "repeat": self.maybe(2)}
        keys["ngram_filter"] = self.maybe({"count": 2}, chance=0.15)
        return {key: value for key, value in keys.items() if value is not None}

    def config(self):
        names = self.sample(["code", "books", "web"], self.randint(2, 3))
        sources = {name: self.source_keys() for name in names}
        rules = {"temperature": 2}, {"unimax": 9}, {"unimax": 3, "rows": 120}
        if "web" in sources:
            inner = {name: self.source_keys() for name in ("en", "de")}
            sources["web"] = {"sources": inner, "weights": self.one(*rules)}
        if not (rule := self.maybe(*rules)):
            for name, weight in self.weights(names).items():
                sources[name]["weight"] = weight
        stages = {
            self.one(5, "400 tokens", "21%"): self.later_weights(names),
            "70%": {"weights": self.later_weights(names), "ramp": self.one(3, "12.5%", "0.2K")},
        }
        held_out = {"path": "pages", "split": {"weights": [15, 1], "part": 1}, "overlap": 4}
        keys = {
            "length": LENGTH,
            "batch_size": self.one(4, {0: 4, 9: 6}),
            **self.one({"steps": 30}, {"tokens": "1.9K"}),
            "seed": self.maybe(3),
            "sources": sources,
            "weights": rule,
            "weights_by": self.maybe("tokens", chance=0.5),
            "order": self.maybe("random"),
            "leaf": self.maybe(True),
            "stages": self.maybe(stages, chance=0.7),
            "skip": self.maybe([[1, 3]], [[2, 4], [12, 13]]),  # over no stage's start
            "exclude": self.maybe({4: {names[0].replace("web", "web/en"): [1, 2, "numbers.txt"]}}),
            "evals": {names[0]: held_out},
        }
        lines = [f"{key}: {json.dumps(value)}" for key, value in keys.items() if value is not None]
        config = "load('''\n" + "\n".join(lines) + "\n''')"
        if self.maybe(True, chance=0.1):
            return f"batches = {config}.evals[{names[0]!r}]"
        return f"batches = {config}.train" + self.reweights(names)

    def program(self, number):
        if number % 40 == 39:
            return self.batches(self.many_sources())
        if number % 10 in (3, 6):
            return self.tuning()
        if number % 10 == 8:
            return self.later_phase()
        return [
            lambda: self.batches(f"rows = {self.ordered(self.alone())}"),
            lambda: self.batches(*self.mixture()),
            self.config,
            lambda: self.batches(f"rows = {self.ordered(self.alone())}"),
            lambda: self.batches(*self.mixture()),
            lambda: self.one(self.config(), self.batches(f"rows = {self.other_order()}")),
        ][number % 6]()


def entry(number):
    """Draws programs until one is finite, and is not refused or warned of."""
    drawer = Drawer(number)
    while True:
        program = drawer.program(number)
        with contextlib.suppress(ValueError, UserWarning):
            batches = programs.reweighted(*programs.run(program))
            if 2 <= len(steps := programs.steps_of(batches)) <= 10**9:
                states = [batches.state(step) for step in (steps[len(steps) // 3], steps.stop)]
                return {"program": program, "gave": programs.observed(batches), "states": states}


def main(release):
    home = programs.HOME / release
    (home / "folders").mkdir(parents=True)
    with contextlib.chdir(home / "folders"):
        write_folders()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        programs.lay_out(release, Path(folder))
        warnings.simplefilter("error", UserWarning)
        lines = "".join(json.dumps(entry(number)) + "\n" for number in range(COUNT))
    (home / "record.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
    print(f"{home}: {COUNT} programs, run by {Path(jd.__file__).parent}")


if __name__ == "__main__":
    main(*sys.argv[1:])

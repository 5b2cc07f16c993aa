"""Converting and tokenizing."""

import functools
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import h5py
import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, hdf5, line, medians, ratio, seconds, with_documents
from tests.helpers import array_record, example


@case
def convert(scratch):
    count, cores = 1 << 25, os.sched_getaffinity(0)
    folder = hdf5(scratch / "data", with_documents(count), 1)

    def by_protobuf(options):
        values = h5py.File(folder / "00000.h5")["data"][:]
        docs = np.split(values, np.flatnonzero(values == 50256) + 1)
        records = (example(text=d[i : i + 2048]) for d in docs for i in range(0, len(d), 2048))
        array_record(Path(tempfile.mkdtemp(dir=scratch), "theirs"), records, options)

    def by_us(compress):
        jd.write(jd.Corpus(folder, eos_id=50256), tempfile.mkdtemp(dir=scratch), compress=compress)

    os.sched_setaffinity(0, {min(cores)})
    for compress, options in [(False, "uncompressed"), (True, "zstd:1")]:
        mine, peer = medians(
            lambda compress=compress: count / seconds(lambda: by_us(compress)),
            lambda options=options: count / seconds(lambda: by_protobuf(f"group_size:1,{options}")),
            rounds=3,
        )
        ratio(f"Converting on one core{', zstd' * compress}", mine, "a protobuf loop", peer)
    os.sched_setaffinity(0, cores)


@case
def prepare(scratch):
    """200 MB of Python's own source, in documents of 3 KB. It downloads GPT-2's tokenizer."""
    if not importlib.util.find_spec("tokenizers"):
        return line("Tokenizing", "", "tokenizers is not installed")
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = " ".join("".join(path.read_text(errors="replace") for path in paths).split())
    some = [source[i : i + 3000] for i in range(0, len(source), 3000)]
    texts = list(itertools.islice(itertools.cycle(some), 200_000_000 // 3000))
    (scratch / "in.txt").write_text("".join(f"{text}\n" for text in texts))
    (scratch / "in.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    os.sync()
    tokenizer, counts = jd.load_tokenizer("openai-community/gpt2"), []
    module = importlib.import_module("tokenizers")
    version, library = (
        module.__version__,
        module.Tokenizer.from_str(tokenizer.files()["tokenizer.json"].decode()),
    )
    library = library if version.startswith("0.") else library.compile()

    def bare():
        for i in range(0, len(texts), 1000):
            library.encode_batch(texts[i : i + 1000], add_special_tokens=False)

    def by_us(name):
        out, options = tempfile.mkdtemp(dir=scratch), {"documents": "line"} if "txt" in name else {}
        counts.append(jd.prepare(scratch / name, out, tokenizer, **options)["tokens"])

    runs = [lambda: by_us("in.txt"), lambda: by_us("in.jsonl"), bare]
    if version.startswith("0."):  # each run takes a minute
        *mine, peer = map(seconds, runs)
    else:
        *mine, peer = medians(*(lambda run=run: seconds(run) for run in runs), rounds=3)
    for name, took in zip(["text", "JSON Lines"], mine, strict=True):
        bare_name = f"bare encode_batch {version}"
        ratio(f"Tokenizing 200 MB of {name}", counts[0] / took, bare_name, counts[0] / peer)


_CHATS = """
import sys, tempfile, time
side, path, scratch, workers = sys.argv[1:]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
if side == "ours":
    import jaxlm_data as jd

    tokenizer, prepare, began = jd.load_tokenizer(name), jd.prepare, time.perf_counter()
    out = tempfile.mkdtemp(dir=scratch)
    count = prepare(path, out, tokenizer, task="chat", workers=int(workers))["tokens"]
    took = time.perf_counter() - began
else:
    import datasets, transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)  # the file as it is
    chats = datasets.Dataset.from_json(path, cache_dir=tempfile.mkdtemp(dir=scratch))
    began = time.perf_counter()
    done = chats.map(
        lambda batch: {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
        batched=True,
        num_proc=int(workers),
        remove_columns="messages",
    )
    took = time.perf_counter() - began
    count = sum(len(chunk.values) for chunk in done.data["ids"].chunks)
print(count, took)
"""


@case
def chat(scratch):
    """20,000 chats of six turns. The peer gives no mask, and its reading is not timed."""
    old = Path(sys.prefix, "old-tokenizers")
    if not old.is_dir():
        return line("Chats", "", "transformers is installed by `make test`")
    words = " ".join(topics.values()).split()
    starts = iter(np.random.default_rng(0).integers(0, len(words) - 99, 120_000).tolist())
    with open(scratch / "in.jsonl", "w") as file:
        for _ in range(20_000):
            turns = zip([("user", 25), ("assistant", 75)] * 3, starts, strict=False)
            messages = [{"role": r, "content": " ".join(words[i : i + n])} for (r, n), i in turns]
            print(json.dumps({"messages": messages}), file=file)

    def measure(side, path, workers):
        command = [sys.executable, "-c", _CHATS, side, scratch / "in.jsonl", scratch, str(workers)]
        environment = os.environ | {"PYTHONPATH": f"{path}:{Path(jd.__file__).parents[1]}"}
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        count, took = map(float, done.stdout.split())
        counts.add(count)
        return count / took

    counts, sides = set(), [("theirs", old), ("ours", old), ("ours", scratch)]
    cores = len(os.sched_getaffinity(0))
    peer, *mine = medians(*(functools.partial(measure, *side, cores) for side in sides), rounds=3)
    for version, rate in zip(["0.2x", "1.x"], mine, strict=True):
        ratio(f"Chats, tokenizers {version}", rate, "datasets.map, apply_chat_template", peer)
    assert len(counts) == 1, counts

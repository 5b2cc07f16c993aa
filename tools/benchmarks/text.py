"""The case that tokenizes."""

import itertools
import json
import sysconfig
import time
from pathlib import Path

import numpy as np

import jaxlm_data as jd

from .harness import Figure, seconds

TEXT_TOKENIZER, CHAT_TOKENIZER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare(bench):
    """The text is Python's own source. The two tokenizers come from the Hugging Face hub."""
    import huggingface_hub
    import tokenizers

    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = " ".join("".join(path.read_text(errors="replace") for path in paths).split())
    pages = [source[start : start + 3000].strip() for start in range(0, len(source), 3000)]
    texts = list(itertools.islice(itertools.cycle(pages), bench.scaled(100_000_000 // 3000)))
    starts = np.random.default_rng(0).integers(0, len(source) - 400, (bench.scaled(10_000), 6))
    turns = [("user", 130), ("assistant", 400)] * 3
    chats = [
        [
            {"role": role, "content": source[i : i + n]}
            for (role, n), i in zip(turns, row, strict=True)
        ]
        for row in starts.tolist()
    ]
    for name, lines in {
        "pages.txt": texts,
        "pages.jsonl": (json.dumps({"text": text}) for text in texts),
        "chats.jsonl": (json.dumps({"messages": chat}) for chat in chats),
    }.items():
        (bench.folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def measure(name, tokenizer, **options):
        out = bench.new_folder()
        took = seconds(jd.prepare, bench.folder / name, out, tokenizer, **options)
        counts[name] = len(jd.Corpus(out))
        return counts[name] / took / 1e6

    def measure_bare():
        began, counts["bare"] = time.perf_counter(), len(texts)  # we add an EOS to each
        for start in range(0, len(texts), 1000):
            encoded = bare.encode_batch(texts[start : start + 1000], add_special_tokens=False)
            counts["bare"] += sum(map(len, encoded))
        return counts["bare"] / (time.perf_counter() - began) / 1e6

    counts, tokenizer = {}, jd.load_tokenizer(TEXT_TOKENIZER)
    path = huggingface_hub.hf_hub_download(TEXT_TOKENIZER, "tokenizer.json")
    bare = tokenizers.Tokenizer.from_file(path)
    bare = bare if tokenizers.__version__.startswith("0.") else bare.compile()
    plain, as_json, peer = bench.medians(
        lambda: measure("pages.txt", tokenizer, documents="line"),
        lambda: measure("pages.jsonl", tokenizer),
        measure_bare,
        rounds=3,
    )
    assert len(set(counts.values())) == 1, counts
    yield Figure("Tokenizing text", plain, "M/s", "a bare `encode_batch`", peer)
    yield Figure("The same, as JSON Lines", as_json, "M/s", "a bare `encode_batch`", peer)

    tokenizer = jd.load_tokenizer(CHAT_TOKENIZER)
    (rate,) = bench.medians(
        lambda: measure("chats.jsonl", tokenizer, task="chat", workers=2), rounds=2
    )
    yield Figure("Chats with their masks, on two workers", rate)

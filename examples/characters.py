"""Character-level evaluation: a bigram model's bits a character, with each one scored once.

Give a Graphcore folder (vocab.json, train.txt, valid.txt), or nothing for Python's own docs.
"""

import sys
from pydoc_data.topics import topics

import numpy as np

import jaxlm_data as jd

if len(sys.argv) > 1:
    parts, characters = jd.load_graphcore(sys.argv[1])
    train, valid = parts["train"], parts["valid"]
else:
    characters = jd.Characters.from_text(topics.values())
    corpus = jd.Corpus.from_documents(map(characters.encode, topics.values()))
    train, valid = corpus.split(9, 1, by="content")

counts = np.full((characters.vocab_size,) * 2, 0.1)
np.add.at(counts, (train[:-1], train[1:]), 1)
bits = -np.log2(counts / counts.sum(1, keepdims=True))

total = scored = 0
for batch in jd.Loader(jd.Batches(jd.Windows(valid, 256, overlap=64), size=32)):
    total += (bits[batch["tokens"], batch["targets"]] * batch["mask"]).sum()
    scored += batch["mask"].sum()
print(f"{total / scored:.3f} bits a character, on {scored} of {len(valid)} characters")

"""Masked LM: tokenize once, then choose the length and the masking when reading."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jaxlm_data as jd

EOS, MASK, CLS, PAD = 256, 257, 258, 259

with tempfile.TemporaryDirectory() as scratch:
    text, data = Path(scratch, "text.txt"), Path(scratch, "data")
    text.write_text("\n\n".join(topics.values()), encoding="utf-8")
    jd.prepare(text, data, "bytes", documents="paragraph")

    windows = jd.Windows(jd.Corpus(data), 64, targets=False, prefix=[CLS], pad_id=PAD)
    rows = jd.Masked(windows, mask_id=MASK, vocab_size=260, seed=0, special_ids=[EOS, CLS, PAD])
    for epoch in (0, 1):  # the same row, with new picks
        row = rows.take([0], epoch)
        print(repr(jd.load_tokenizer("bytes").decode(row["tokens"][0]).replace(f"<{MASK}>", "_")))

    batch = jd.Batches(rows.shuffle(seed=0).repeat(), size=256)[0]
    print(f"{batch['mask'].mean():.0%} of a batch is picked")

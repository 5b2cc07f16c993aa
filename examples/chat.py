"""Chat fine-tuning: packed conversations, with the loss on the answers alone."""

import json
import tempfile
from pathlib import Path

import jaxlm_data as jd

with tempfile.TemporaryDirectory() as scratch:
    chats, data = Path(scratch, "chats.jsonl"), Path(scratch, "data")
    with chats.open("w") as file:
        for n in range(100):
            question = {"role": "user", "content": f"What is {n} squared?"}
            answer = {"role": "assistant", "content": str(n * n)}
            print(json.dumps({"messages": [question, answer]}), file=file)
    roles = {"user": ("Q:\n", "\n"), "assistant": ("A:\n", "\n")}
    jd.prepare(chats, data, "bytes", task="chat", roles=roles)

    rows = jd.Packed(jd.Corpus(data), 128, long="drop").shuffle(seed=0)
    row, decode = rows[0], jd.load_tokenizer("bytes").decode
    print("reads: ", repr(decode(row["tokens"][row["segment_ids"] > 0])))
    print("learns:", repr(decode(row["targets"][row["mask"] == 1])))

"""The code that a user brings: a kind of rows, a foreign source, and functions."""

import numpy as np

import jaxlm_data as jd


class Counting(jd.Rows):
    """Its values show the index and the epoch that it was asked for."""

    def __init__(self, count, columns):
        self.count, self.columns = count, columns

    def __len__(self):
        return self.count

    def take(self, indices, epochs=0):
        first = np.asarray(indices) * 7 + np.asarray(epochs) % 1009 * 1000
        batch = {}
        for name, shape in self.columns.items():
            values = np.add.outer(first, np.arange(np.prod(shape, dtype=int)).reshape(shape))
            batch[name] = np.minimum(values % 5, 1) if name.endswith("mask") else values
        return {name: values.astype(np.int32) for name, values in batch.items()}


def foreign_list(count, columns):
    batch = Counting(count, columns).take(np.arange(count))
    return [{name: v[i].astype(np.int64) for name, v in batch.items()} for i in range(count)]


def reverse(rows):
    return rows | {"tokens": rows["tokens"][:, ::-1]}


def salt(rows, keys):
    """Every bit of a key has a say in the tokens."""
    noise = (keys % np.uint64(65521)).astype(np.int32)
    return rows | {"tokens": rows["tokens"] ^ noise[:, None]}


def add_total(rows):
    return rows | {"total": rows["mask"].sum(axis=1)}


def score_the_end(record, tokenizer):
    tokens = list(tokenizer.encode(record["completion"]))
    return {"tokens": tokens, "loss_mask": [int(i > 2) for i in range(len(tokens))]}

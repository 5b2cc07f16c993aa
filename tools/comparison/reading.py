"""What is asked of rows and batches once they are built."""

import json
import math
import sys

import jaxlm_data as jd
from comparison.record import batch_summary, full_repr


def read_rows(rng, record, rows):
    record.note("fact: rows", {"repr": full_repr(rows), "len": len(rows), "shapes": rows.shapes})
    record.attempt("batch: past the last row", rows.take, [len(rows)])
    if len(rows):
        indices = [rng.randrange(min(len(rows), 10**15)) for _ in range(5)]
        epochs = [rng.choice([0, 1, 2, 1000]) for _ in indices]
        record.observe("batch: take", lambda: batch_summary(rows.take(indices, epochs)))
        record.observe("batch: first row", lambda: batch_summary(rows[0]))


def chosen_steps(rng, batches):
    """Early steps, where ramps and skips lie; the last, which is padded; and far ones."""
    count = len(batches)
    steps = {0, 1, rng.randrange(2, 9), rng.randrange(min(count, 2000))}
    if count == sys.maxsize:
        steps |= {rng.randrange(10**7), rng.randrange(10**12), 2**50}
    else:
        steps |= {rng.randrange(count), count - 1}
    return sorted(step for step in steps if step < count)


def read_batches(rng, record, batches, states):
    record.note("fact: batches", {"repr": full_repr(batches), "len": len(batches)})
    steps = chosen_steps(rng, batches)
    read = [read_step(rng, record, batches, step) for step in steps]
    record.read = all(read)
    if len(batches) != sys.maxsize:
        record.attempt("batch: past the last step", batches.__getitem__, len(batches))
    for step in dict.fromkeys([0, rng.choice(steps), steps[-1] + 1]):
        state = record.observe(f"state: {step}", state_as_json, batches, step)
        if state is not None:
            record.states[str(step)] = state
    # The release checks its own states, so that both records have the same labels.
    for step, state in (record.states if states is None else states).items():
        record.observe(f"check: {step}", batches.check, state)
    if rng.random() < 0.05:
        record.attempt("batch: loader", read_loader, record, batches, rng.choice(steps))


def read_step(rng, record, batches, step):
    batch = record.attempt(f"batch: {step}", batches.__getitem__, step)
    if batch is None:
        return False
    record.note(f"batch: {step}", batch_summary(batch))
    record.observe(f"fact: position({step})", batches.position, step)
    count = math.prod(batch["tokens"].shape[:-1])
    for row in sorted({rng.randrange(count), count - 1}):
        record.observe(f"trace: step {step}, row {row}", trace, batches, step, row)
    return True


def trace(batches, step, row):
    found = batches.trace(step, row)
    return {name: getattr(found, name) for name in ("source", "epoch", "padding", "spans")}


def state_as_json(batches, step):
    return json.loads(json.dumps(batches.state(step)))


def read_loader(record, batches, step):
    with iter(jd.Loader(batches, start=step, prefetch=1)) as loader:
        record.note("batch: loader", batch_summary(next(loader)))
        record.note("state: loader", loader.get_state())

"""Random `Batches`, nearly always with arguments that fit their rows."""

import jaxlm_data as jd
from comparison import options


def sizes(rng, unit):
    def size():
        return unit * rng.choice([1, 1, 2, 3, 4, 8, 16 if unit > 2 else 64])

    if rng.random() < 0.7:
        return {0: size()}
    return {0: size()} | {step: size() for step in rng.sample([1, 2, 3, 7, 50, 10**6], 2)}


def random_batches(rng, rows):
    hosts, microbatches = rng.choice([1, 1, 1, 2, 3, 4]), rng.choice([None, None, None, 1, 2, 3])
    ramp = sizes(rng, hosts * (microbatches or 1))
    full_steps = len(rows) // max(ramp.values())
    chosen = {"microbatches": microbatches}
    if full_steps > 15 and rng.random() < 0.3:
        chosen["skip"] = [range(*steps) for steps in options.skips(rng)]
        full_steps -= 9
    if full_steps and rng.random() < 0.3:
        chosen["remainder"] = "drop"
    if full_steps and rng.random() < 0.25:
        chosen["steps"] = rng.randint(1, min(full_steps, rng.choice([20, 10**5, 10**10])))
    if "encoder_tokens" not in rows.shapes and rng.random() < 0.2:
        lengths = options.piece_lengths(rng, rows.shapes["tokens"][0])
        chosen["length"] = rng.choice([lengths, lengths, lengths[0]])
    batches = jd.Batches(rows, ramp if len(ramp) > 1 else ramp[0], **chosen)
    return batches.shard(rng.randrange(hosts), hosts) if hosts > 1 else batches

"""Random arguments, which Python pipelines and YAML configs share."""

from comparison.sources import seed, some

LENGTHS = [1, 2, 5, 8, 8, 8, 17, 24, 24, 24, 64, 64, 64, 128, 512]
PAD_IDS = [0, 3, 50256, -1]
IDS = [[], [7], [7], [300, 70000]]
WEIGHTS = [1, 1, 2, 3, 10, 0.7, 0.3, 0.1, 0.25, 1 / 3, 0.001, 969]


def windows(rng, length):
    options = some(rng, 0.3, pad_id=PAD_IDS)
    if length > 4:
        options |= some(rng, 0.25, prefix=IDS, suffix=IDS)
    room = length - len(options.get("prefix", [])) - len(options.get("suffix", []))
    return options | some(rng, 0.4, overlap=[0, room // 4, room // 2, room - 1])


def packed(rng):
    return some(
        rng,
        0.35,
        long=["fold", "fold", "truncate", "truncate", "drop"],
        min_length=[0, 1, 2, 3, 5],
        short_prob=[0.0, 0.1, 0.5, 1.0],
        max_segments=[1, 2, 3, 8],
        seed=[seed(rng)],
        pad_id=PAD_IDS,
    )


def pairs(rng, length):
    options = some(rng, 0.4, keep=["head", "tail"], pad_id=PAD_IDS)
    if length > 4:
        options |= some(rng, 0.4, input_prefix=IDS, input_suffix=IDS)
        options |= some(rng, 0.6, target_prefix=IDS, target_suffix=IDS)
    return options


def masked(rng):
    vocab_size = rng.choice([10, 120, 50_000, 2**31 - 1])
    options = {"mask_id": rng.choice([4, vocab_size - 1]), "vocab_size": vocab_size}
    options["seed"] = seed(rng)
    return options | some(rng, 0.5, rate=[0.01, 0.3, 1.0], special_ids=[[0], [0, 1, 7], [9, 2]])


def blocks(rng):
    return {"block": rng.choice([1, 2, 7, 64, 5000])} | some(rng, 0.6, window=[1, 2, 5, 100])


def weights(rng, count):
    values = [rng.choice([*WEIGHTS, rng.random()]) for _ in range(count)]
    if count > 1 and rng.random() < 0.15:
        values[rng.randrange(count)] = 0
    return values


def skips(rng):
    starts = [rng.randrange(6) for _ in range(rng.randint(1, 3))]
    return [[start, start + rng.randint(1, 3)] for start in starts]


def piece_lengths(rng, length):
    divisors = [n for n in range(1, length + 1) if length % n == 0 and length // n <= 8]
    return {0: rng.choice(divisors), rng.randint(1, 6): rng.choice(divisors)}

"""Direct preference optimization: a small model learns to prefer polite answers."""

import jax
import model
import optax

import jaxlm_data as jd

BETA = 0.1
optimizer = optax.adam(1e-3)


def log_odds(params: dict, batch: dict) -> jax.Array:
    """Returns, for each row, the chosen answer's log probability less the rejected one's."""
    losses = {}
    for side in ("chosen", "rejected"):
        names = ("tokens", "targets", "mask", "segment_ids", "positions")
        columns = {name: batch[f"{side}_{name}"] for name in names}
        losses[side] = model.token_losses(params, columns).sum(-1)
    return losses["rejected"] - losses["chosen"]


def loss_of(params: dict, reference: dict, batch: dict) -> jax.Array:
    losses = -jax.nn.log_sigmoid(BETA * (log_odds(params, batch) - log_odds(reference, batch)))
    return losses.mean(where=batch["chosen_index"] >= 0)  # a filler row has -1


@jax.jit
def step(params: dict, reference: dict, state: optax.OptState, batch: dict) -> tuple:
    loss, gradients = jax.value_and_grad(loss_of)(params, reference, batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def main() -> None:
    sums = [list(range(1, 3 + n % 4 * 4 + n % 3)) for n in range(100)]
    records = [
        {"prompt": f"Add {numbers}.", "chosen": f" It is {sum(numbers)}.", "rejected": " Go away."}
        for numbers in sums
    ]
    chosen, rejected = jd.tokenize(records, "bytes", task="preference")
    pairs = jd.Zip(chosen=jd.Examples(chosen, 96), rejected=jd.Examples(rejected, 96))
    # Each batch has pairs of like lengths, and is cut to the shortest bucket that holds them.
    train = jd.Batches(pairs.shuffle(seed=0, group=8), size=8, epochs=4, buckets=[48, 96])

    params = reference = model.init(jax.random.key(0), vocab_size=257)
    state = optimizer.init(params)
    for number, batch in enumerate(jd.Loader(train)):
        params, state, loss = step(params, reference, state, batch)
        if number % 10 == 0:
            print(f"step {number}: loss {loss:.3f}, on {batch['chosen_tokens'].shape}")


if __name__ == "__main__":
    main()

"""Direct preference optimization: a small model learns to prefer polite answers."""

import jax
import model
import optax

import jaxlm_data as jd

BETA = 0.1

records = [
    {"prompt": f"What is {n} + 1?", "chosen": f" It is {n + 1}.", "rejected": " Go away."}
    for n in range(200)
]
chosen, rejected = jd.tokenize(records, "bytes", task="preference")
pairs = jd.Zip(chosen=jd.Examples(chosen, 32), rejected=jd.Examples(rejected, 32))
train = jd.Batches(pairs.shuffle(seed=0).repeat(), size=8, steps=41)


def log_odds(params: dict, batch: dict) -> jax.Array:
    """Returns, for each row, the chosen answer's log probability less the rejected one's."""
    losses = {}
    for side in ("chosen", "rejected"):
        names = ("tokens", "targets", "mask", "segment_ids", "positions")
        columns = {name: batch[f"{side}_{name}"] for name in names}
        losses[side] = model.token_losses(params, columns).sum(-1)
    return losses["rejected"] - losses["chosen"]


def loss_of(params: dict, batch: dict) -> jax.Array:
    losses = -jax.nn.log_sigmoid(BETA * (log_odds(params, batch) - log_odds(reference, batch)))
    return losses.mean(where=batch["chosen_index"] >= 0)  # a filler row has -1


@jax.jit
def step(params: dict, state: optax.OptState, batch: dict) -> tuple:
    loss, gradients = jax.value_and_grad(loss_of)(params, batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


params = reference = model.init(jax.random.key(0), vocab_size=257)
optimizer = optax.adam(1e-3)
state = optimizer.init(params)
for number, batch in enumerate(jd.Loader(train)):
    params, state, loss = step(params, state, batch)
    if number % 10 == 0:
        print(f"step {number}: loss {loss:.3f}")

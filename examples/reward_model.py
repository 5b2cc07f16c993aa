"""A reward model: a head on each text's last token learns which answers are polite."""

import jax
import jax.numpy as jnp
import model
import optax

import jaxlm_data as jd

EOS = 256

answers = {"Gladly! It is {}.": True, "Ugh. It is {}, you fool.": False}
records = [
    {"text": f"What is {n} + 1? {answer.format(n + 1)}", "polite": polite}
    for n in range(300)
    for answer, polite in answers.items()
]
corpus = jd.tokenize(records, "bytes", keep=["polite"])
train, held_out = (
    jd.Examples(part, 32, long="truncate", suffix=[EOS], columns=["polite"], targets=False)
    for part in corpus.split(9, 1, by="content")
)


@jax.jit
def rewards(params: dict, batch: dict) -> jax.Array:
    last = batch["positions"].argmax(-1)  # the EOS, which a cut text keeps too
    return model.hidden_states(params, batch)[jnp.arange(len(last)), last] @ params["head"]


def loss_of(params: dict, batch: dict) -> jax.Array:
    losses = optax.sigmoid_binary_cross_entropy(rewards(params, batch), batch["polite"])
    return losses.mean(where=batch["index"] >= 0)  # a filler row has -1


@jax.jit
def step(params: dict, state: optax.OptState, batch: dict) -> tuple:
    updates, state = optimizer.update(jax.grad(loss_of)(params, batch), state)
    return optax.apply_updates(params, updates), state


params = model.init(jax.random.key(0), vocab_size=257) | {"head": jnp.zeros(model.WIDTH)}
optimizer = optax.adam(1e-3)
state = optimizer.init(params)
test = held_out.take(range(len(held_out)))
batches = jd.Batches(train.shuffle(seed=0), size=16, epochs=2)
for number, batch in enumerate(jd.Loader(batches)):
    if number % 10 == 0:
        accuracy = ((rewards(params, test) > 0) == test["polite"]).mean()
        print(f"step {number}: held-out accuracy {accuracy:.0%}")
    params, state = step(params, state, batch)

"""Training loops that the tests of the tuner, SOAP and Muon share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad_optax as mg

STEP_COUNT = 400
COSINE = optax.warmup_cosine_decay_schedule(0.0, 1.0, 20, STEP_COUNT)


def scan_updates(tx, params, grads):
    """Returns the updates for a fixed stack of gradients, and the last state."""

    def take_step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), updates

    (_, state), updates = jax.lax.scan(take_step, (params, tx.init(params)), grads)
    return updates, state


def update_recent_mean(mean, value, count, memory=np.inf):
    return mean + max(5 / (count + 4), 1 / memory) * (value - mean)


def make_network(seed, scale=0.3):
    rng = np.random.default_rng(seed)
    shapes = {"hidden": (8, 16), "bias": (16,), "output": (16, 4)}
    return {name: jnp.asarray(scale * rng.normal(size=s), "f4") for name, s in shapes.items()}


def fit_teacher(tx, params, teacher, loss_scale=1.0, state=None):
    """Returns each step's loss on new inputs labelled by `teacher`, the parameters and state."""

    def predict(weights, x):
        return jnp.tanh(x @ weights["hidden"] + weights["bias"]) @ weights["output"]

    def compute_loss(weights, x):
        return loss_scale * jnp.mean((predict(weights, x) - predict(teacher, x)) ** 2)

    def take_step(carry, x):
        params, state = carry
        loss = compute_loss(mg.eval_params(state, params), x) / loss_scale
        updates, state = tx.update(jax.grad(compute_loss)(params, x), state, params)
        return (optax.apply_updates(params, updates), state), loss

    batches = np.random.default_rng(0).normal(size=(STEP_COUNT, 32, 8)).astype("f4")
    carry = params, tx.init(params) if state is None else state
    (params, state), losses = jax.lax.scan(take_step, carry, batches)
    return losses, params, state

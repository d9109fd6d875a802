"""The runs that produced the saved states in `tests/saved`.

`python -m tests.samples tests/saved/format_N/runs` writes them with the installed release. Do that
once for each new format, and never rewrite a released one.
"""

import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import metagrad_optax as mg
from tests.optimizers import CASES, make_params

ROUNDS_BEFORE_SAVE, ROUNDS_AFTER_SAVE = 400, 200


class Sample(NamedTuple):
    """A noisy regression whose optimum lies in every domain. `informed` passes the features."""

    make: Callable
    size: int = 16
    batch_size: int = 8
    informed: bool = False
    saved_round: int = ROUNDS_BEFORE_SAVE

    def make_params(self):
        return (
            make_params() if self.size == 16 else make_params() | {"weights": jnp.zeros(self.size)}
        )

    def make_stream(self):
        rng, rounds = np.random.default_rng(0), self.saved_round + ROUNDS_AFTER_SAVE
        X = rng.normal(size=(rounds, self.batch_size, self.size))
        X += rng.normal(size=(rounds, self.batch_size, 1))
        y = X[..., :3] @ [0.5, 0.3, 0.1] + 0.1 + 0.05 * rng.normal(size=(rounds, self.batch_size))
        return X * (np.geomspace(0.01, 100, self.size) if self.informed else 1), y

    def run(self, params, state, rows):
        features = get_features if self.informed else None
        stream = tuple(column[rows] for column in self.make_stream())
        return mg.run_online(
            self.make(), compute_loss, params, stream, state=state, features=features
        )

    def resume(self, params, state):
        """Returns the mean loss in the next 20 rounds, and in all remaining rounds."""
        losses = self.run(params, state, slice(self.saved_round, None)).losses
        return [float(losses[:20].mean()), float(losses.mean())]


def compute_loss(params, row):
    return jnp.mean((row[0] @ params["weights"] + params["bias"] - row[1]) ** 2)


def get_features(row):
    return {"bias": jnp.ones(()), "weights": row[0][0]}


def make_chain():
    schedule = optax.cosine_decay_schedule(1.0, 2 * (ROUNDS_BEFORE_SAVE + ROUNDS_AFTER_SAVE))
    transforms = {"bias": mg.metagrad(), "weights": mg.metagrad_adamw(schedule, weight_decay=0.01)}
    tx = optax.chain(
        optax.clip_by_global_norm(10.0), optax.partition(transforms, {k: k for k in transforms})
    )
    return optax.apply_if_finite(tx, 3)


SAMPLES = {name: Sample(case.make) for name, case in CASES.items()} | {
    "chain": Sample(make_chain),
    "informed": Sample(mg.metagrad, batch_size=1, informed=True),
    "wide": Sample(mg.metagrad, size=520, saved_round=1500),
}


def make_minibatches(round_count):
    """Returns a minibatch regression on features of mixed scales, which converges early."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(round_count, 16, 30)) * np.geomspace(0.1, 10, 30)
    return X, X @ rng.normal(size=30) + 0.1 * rng.normal(size=(round_count, 16))


def run_minibatches(tx, params, state, stream, pass_value):
    """Returns the final parameters and state, and the losses."""

    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(lambda w: jnp.mean((batch[0] @ w - batch[1]) ** 2))(
            params
        )
        updates, state = tx.update(grads, state, params, value=value if pass_value else None)
        return (params + updates, state), value

    return jax.lax.scan(step, (params, state), stream)


def write_samples(output_directory):
    output_directory.mkdir(parents=True)
    later_losses = {}
    for name, sample in SAMPLES.items():
        if (
            name == "wide"
        ):  # At its default rank its state takes 10 MB. `free_sketch` has the same fields.
            continue
        run = sample.run(sample.make_params(), None, slice(sample.saved_round))
        saved = jax.device_get({"params": run.params, "state": run.state})
        (output_directory / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(saved))
        later_losses[name] = sample.resume(run.params, run.state)
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(saved))
        if name == "chain":
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(output_directory.resolve() / "chain.orbax", saved)
    (output_directory / "later_losses.json").write_text(json.dumps(later_losses, indent=1) + "\n")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))

"""The result of a run over a stream."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core import pickling, validation
from metagrad_optax.core.master import Master, Memories
from metagrad_optax.serialization.results import register_result_type


@register_result_type("carry")
class Carry(NamedTuple):
    """The loop state between rounds.

    Attributes:
        params: The optimizer's parameters.
        state: Its state.
        params_sum: The sum of `params` over the rounds.
        sum_error: The rounding error of that sum.
        serving: The state of the loop's `Server`, if it has one.
    """

    params: Any
    state: Any
    params_sum: Any
    sum_error: Any
    serving: Any = None

    def get_served_params(self) -> Any:
        """Return the parameters to predict with."""
        return self.params if self.serving is None else self.serving.weights

    def compute_average(self, round_count: Any) -> Any:
        """Return the mean of the parameters over `round_count` rounds."""
        round_count = jnp.asarray(round_count, float)

        def average_leaf(total: jax.Array, param: jax.Array) -> jax.Array:
            count = round_count.reshape(round_count.shape + (1,) * (total.ndim - round_count.ndim))
            return jnp.where(count > 0, total / count.astype(total.dtype), param)

        return jax.tree.map(average_leaf, self.params_sum, self.params)


@register_result_type("history")
class History(NamedTuple):
    """The values of each round, with rounds on the leading axis.

    Attributes:
        params: The parameters at which the loss was evaluated.
        gradients: The gradients at those parameters.
        master: The output of `read_master` before the round, if the optimizer has one master.
        memories: The output of `read_memories` before the round, for `metagrad`.
    """

    params: Any
    gradients: Any
    master: Master | None
    memories: Memories | None = None


class RoundLog(NamedTuple):
    """The fields of `Result` that have an entry for each round."""

    losses: Any
    predictions: Any = None
    comparator_losses: Any = None
    linear_regrets: Any = None
    history: Any = None


@register_result_type("result")
class Result(NamedTuple):
    """A run so far. Arrays with an entry for each round cover the rounds of the last call only.

    Attributes:
        losses: The loss of each round, before the update.
        rounds: The total number of rounds, including those of the runs that this one resumed.
        comparator: The fixed parameters u that regret is measured against, if any.
        comparator_losses: With a `comparator` u, its loss in each round.
        linear_regrets: With a `comparator` u, (w − u)·g in each round.
        history: With `record=True`, a `History`.
        classes: For `run_linear` with labels: those for −1 and +1, or one for each row of `params`.
        end: The carry after the last round. For sparse rows, it holds only the columns seen.
        rewind: The carry before the last round, and that round's row. The last update was made
            without the next row's features, so a resumed run repeats it.
        predictions: For `run_linear`, `X @ params.T` in each round, before the update, or with a
            `horizon` at the start of the round's block. That is the log-odds for the logistic
            loss, and the log of the mean for the Poisson loss.
        columns: The column names of each data frame in the stream, which later chunks must match.
        format: The format version of the release that produced this result.
    """

    losses: jax.Array
    rounds: int
    comparator: Any
    comparator_losses: jax.Array | None
    linear_regrets: jax.Array | None
    history: History | None
    classes: tuple | None
    end: Any
    rewind: tuple[Carry, Any] | None
    predictions: jax.Array | None = None
    columns: dict[int, tuple] | None = None
    format: int | None = None

    @property
    def params(self) -> Any:
        """The parameters for the next round, or with a `horizon` for that many rounds."""
        return self.end.get_served_params()

    @property
    def state(self) -> Any:
        """The optimizer state."""
        return self.end.state

    @property
    def average(self) -> Any:
        """The mean of the parameters over all rounds."""
        return self.end.compute_average(self.rounds)

    @property
    def regret(self) -> jax.Array:
        """The cumulative loss minus the comparator's, after each round."""
        return jnp.cumsum(self.losses - _require_comparator(self.comparator_losses), axis=-1)

    @property
    def variance(self) -> jax.Array:
        """The regret bound's V = Σ((w − u)·g)², after each round."""
        return jnp.cumsum(_require_comparator(self.linear_regrets) ** 2, axis=-1)


def _require_comparator(values: jax.Array | None) -> jax.Array:
    if values is None:
        raise ValueError("This run has no comparator: pass `comparator=u` to the runner.")
    return values


def build_result(
    logs: list[RoundLog], round_count: int, end: Any, comparator: Any = None, rewind: Any = None
) -> Result:
    """Return the result whose per-round fields are the concatenation of `logs`."""
    concatenate: Any = jnp.concatenate if validation.is_traced(logs) else np.concatenate
    logs = logs or [RoundLog(np.zeros(0, np.float32))]
    log = jax.tree.map(lambda *parts: concatenate(parts), *logs)
    return Result(
        **jax.device_put(log)._asdict(),
        rounds=round_count,
        comparator=comparator,
        classes=None,
        end=end,
        rewind=rewind,
        format=pickling.FORMAT,
    )


class LogChain(NamedTuple):
    """An immutable linked list of logs. None is the empty list."""

    previous: Any
    last: RoundLog


def unroll_logs(chain: LogChain | None) -> list[RoundLog]:
    """Return the logs of `chain`, oldest first."""
    logs = []
    while chain:
        chain, log = chain
        logs.append(log)
    return logs[::-1]

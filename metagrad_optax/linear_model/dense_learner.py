"""`metagrad()` for a linear model on dense rows, with its state packed into one host array."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad import factory
from metagrad_optax.linear_model import extrapolation
from metagrad_optax.linear_model.losses import Loss
from metagrad_optax.linear_model.objective import Example, Objective
from metagrad_optax.linear_model.packing import PackedLayout
from metagrad_optax.linear_model.serving import dense, schedule
from metagrad_optax.linear_model.serving.schedule import ServingOptions
from metagrad_optax.linear_model.transaction import copy_shallow
from metagrad_optax.serialization import records
from metagrad_optax.serialization.states import upgrade_state
from metagrad_optax.streaming import compilation, devices, finite, loop
from metagrad_optax.streaming.errors import DivergenceError
from metagrad_optax.streaming.result import Carry

# The approximate number of feature values per call. A single row incurs the cost of copying a whole
# block, and a long stream that of each call. At this size both are small relative to the updates.
BLOCK_ELEMENTS, MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 2**13, 32, 256
# With more weights than this, a row's arithmetic costs more than launching its kernels.
MAX_SINGLE_KERNEL_WEIGHTS = 512


class DenseConfig(NamedTuple):
    """What determines the state's layout. The last column of the weights is the intercept."""

    weights_shape: tuple[int, ...]
    rank: int | None
    track: bool
    is_serving: bool = False
    calibrates: bool = False

    def make_optimizer(self) -> Any:
        return factory.metagrad(rank=self.rank, track=self.track)

    def init_carry(self) -> Carry:
        weights = jnp.zeros(self.weights_shape, jnp.float32)
        return self.configure_carry(loop.init_carry(weights, self.make_optimizer().init(weights)))

    def configure_carry(self, carry: Carry) -> Carry:
        """Return `carry` with this layout's serving state. The caller then sets its horizon."""
        options = ServingOptions(1, self.calibrates) if self.is_serving else None
        return dense.configure_carry(self.make_optimizer(), carry, options)


class _ProgramInputs(NamedTuple):
    packed_carry: Any
    row_count: Any
    objective_scalars: Any
    logs_served_loss: Any
    features: Any
    targets: Any
    sample_weights: Any


class _ProgramOutputs(NamedTuple):
    """`nan_indicator` is 0 if the weights and the losses are finite, and NaN otherwise."""

    packed_carry: Any
    losses: Any
    nan_indicator: Any


class _Layouts(NamedTuple):
    carry: PackedLayout
    inputs: PackedLayout
    outputs: PackedLayout
    block_size: int


@functools.lru_cache(compilation.CACHE_SIZE)
def _make_layouts(config: DenseConfig) -> _Layouts:
    def make_spec(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    carry = PackedLayout(devices.call_without_mesh(jax.eval_shape, config.init_carry))
    column_count = config.weights_shape[-1]
    block_size = min(max(BLOCK_ELEMENTS // column_count, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    inputs = _ProgramInputs(
        packed_carry=make_spec(carry.size),
        row_count=make_spec(),
        objective_scalars=make_spec(3),
        logs_served_loss=make_spec(),
        features=make_spec(block_size, column_count),
        targets=make_spec(block_size),
        sample_weights=make_spec(block_size),
    )
    outputs = _ProgramOutputs(make_spec(carry.size), make_spec(block_size), make_spec())
    return _Layouts(carry, PackedLayout(inputs), PackedLayout(outputs), block_size)


@functools.lru_cache(compilation.CACHE_SIZE)
def _compile_init(config: DenseConfig) -> Callable[[], jax.Array]:
    return compilation.jit_on_cpu(lambda: _make_layouts(config).carry.pack(config.init_carry()))


@functools.lru_cache(compilation.CACHE_SIZE)
def _compile_loop(config: DenseConfig, loss: Loss) -> Callable[[np.ndarray], jax.Array]:
    """Return a function from packed `_ProgramInputs` to packed `_ProgramOutputs`."""
    layouts, tx = _make_layouts(config), config.make_optimizer()
    column_count = config.weights_shape[-1]
    is_penalized = np.arange(column_count) < column_count - 1

    def run_block(packed_inputs: jax.Array) -> jax.Array:
        inputs = layouts.inputs.unpack(packed_inputs)
        objective = Objective(loss, *inputs.objective_scalars)

        def bind_decay(function: Callable[..., jax.Array]) -> Callable[[Any, Example], jax.Array]:
            return lambda weights, row: function(
                weights, row, jnp.where(is_penalized, objective.alpha * row[2], 0)
            )

        server = dense.DenseServer(objective, inputs.logs_served_loss > 0)
        # Without lookahead, a row's loss is that of a prediction made just before the row.
        loop_config = loop.LoopConfig(
            tx,
            bind_decay(objective),
            bind_decay(objective.compute_features),
            objective.evaluate_row,
            server=server if config.is_serving else None,
            prepare_fn=extrapolation.shrink_point,
        )
        carry = layouts.carry.unpack(inputs.packed_carry)
        rows = inputs.features, inputs.targets, inputs.sample_weights
        carry, log = loop.run_rows(loop_config, carry, None, rows, inputs.row_count.astype("int32"))
        nan_indicator = jnp.sum(0 * carry.params + 0 * carry.get_served_params())
        nan_indicator += jnp.sum(0 * log.losses)
        outputs = _ProgramOutputs(layouts.carry.pack(carry), log.losses, nan_indicator)
        return layouts.outputs.pack(outputs)

    single_kernel = fits_single_kernel(tx, math.prod(config.weights_shape))
    return compilation.jit_on_cpu(run_block, single_kernel=single_kernel)


@functools.lru_cache(compilation.CACHE_SIZE)
def _compile_conversion(old: DenseConfig, new: DenseConfig) -> Callable[[np.ndarray], jax.Array]:
    """Return a function that converts a packed carry to another `track` or serving state."""

    def convert_carry(packed_carry: jax.Array) -> jax.Array:
        carry = _make_layouts(old).carry.unpack(packed_carry)
        if new.track != old.track:
            carry = carry._replace(state=factory.set_tracking(carry.state, new.rank, new.track))
        return _make_layouts(new).carry.pack(new.configure_carry(carry))

    return compilation.jit_on_cpu(convert_carry)


@functools.lru_cache(compilation.CACHE_SIZE)
def _compile_limits(config: DenseConfig) -> Callable[[np.ndarray], jax.Array]:
    """Return a function from a packed carry to the `FeatureLimits` of each column, stacked."""

    def compute_limits(packed_carry: jax.Array) -> jax.Array:
        carry = _make_layouts(config).carry.unpack(packed_carry)
        limits = extrapolation.compute_limits(carry.state, carry.get_served_params())
        return jnp.stack([jnp.atleast_2d(array)[0, :-1] for array in limits])

    return compilation.jit_on_cpu(compute_limits)


def fits_single_kernel(tx: Any, weight_count: int) -> bool:
    """Return whether the loop can be one kernel. A sketch calls LAPACK, and so may a projection."""
    options = factory.get_options(tx)
    if options is None or options.domain is not None or weight_count > MAX_SINGLE_KERNEL_WEIGHTS:
        return False
    return options.rank in (None, 0) or options.rank >= weight_count


class DenseLearner:
    """The learner of a `LinearModel` on dense rows. It never modifies a packed array in place."""

    def __init__(self, config: DenseConfig, fit_intercept: bool) -> None:
        self.fit_intercept, self.averaged_round_count = fit_intercept, 0
        self.serving_options: ServingOptions | None = None
        self._set_config(config, _compile_init(config)())

    def _set_config(self, config: DenseConfig, packed_carry: Any) -> None:
        self.config, self.layouts = config, _make_layouts(config)
        self.packed_carry = np.asarray(packed_carry)
        # The learner references its program, so that other models cannot evict it from the cache.
        self.programs: dict[Loss, Callable[[np.ndarray], jax.Array]] = {}

    def _copy_carry(self) -> Carry:
        """Replace the packed array with a copy, and return writable views of it."""
        self.packed_carry = self.packed_carry.copy()
        return self.layouts.carry.unpack(self.packed_carry)

    def fork(self) -> Self:
        return copy_shallow(self)

    def select_loop(self, X: Any) -> None:
        """Do nothing: one compiled loop serves all dense rows."""

    def learn_rows(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray, objective: Objective
    ) -> np.ndarray:
        """Learn from each row in order, and return the weighted losses."""
        if objective.loss not in self.programs:
            self.programs = {objective.loss: _compile_loop(self.config, objective.loss)}
        program, outputs = self.programs[objective.loss], self.layouts.outputs.fields
        losses, block_size = np.empty(len(y)), self.layouts.block_size
        for start in range(0, len(y), block_size):
            rows, row_count = slice(start, start + block_size), min(block_size, len(y) - start)
            inputs = self._pack_inputs(X[rows], y[rows], sample_weight[rows], objective)
            run_prefix = functools.partial(self._run_prefix, program, inputs)
            packed, finite_count = finite.run_finite_prefix(run_prefix, row_count)
            if packed is None or finite_count < row_count:
                raise DivergenceError(start + finite_count)
            self.packed_carry = packed[outputs.packed_carry.span]
            losses[rows] = packed[outputs.losses.span][:row_count]
            self.averaged_round_count += row_count
        return losses

    def _pack_inputs(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray, objective: Objective
    ) -> np.ndarray:
        fields, row_count = self.layouts.inputs.fields, len(y)
        packed = np.zeros(self.layouts.inputs.size, np.float32)
        packed[fields.packed_carry.span] = self.packed_carry
        packed[fields.objective_scalars.span] = objective.get_scalars()
        if self.serving_options:
            packed[fields.logs_served_loss.span] = self.serving_options.logs_served_loss
        features = fields.features.view(packed)[:row_count]
        features[:, :-1], features[:, -1] = X, self.fit_intercept
        packed[fields.targets.span][:row_count] = y
        packed[fields.sample_weights.span][:row_count] = sample_weight
        return packed

    def _run_prefix(self, program: Callable, inputs: np.ndarray, row_count: int) -> Any:
        """Return the packed outputs after `row_count` rows, or None if they are not finite."""
        inputs[self.layouts.inputs.fields.row_count.span] = row_count
        packed = np.asarray(program(inputs))
        return None if packed[self.layouts.outputs.fields.nan_indicator.span.start] else packed

    def get_weights(self, columns: Any = None, average: bool = False) -> tuple[np.ndarray, Any]:
        """Return the coefficients, with a row for each of `columns`, and the intercept.

        They are the weights to serve, or with `average` the mean of the optimizer's own.
        """
        fields = self.layouts.carry.fields
        if average:
            total = fields.params_sum.view(self.packed_carry).astype(float)
            weights = total.T / self.averaged_round_count
        else:
            weights = fields.get_served_params().view(self.packed_carry).astype(float).T
        return weights[:-1] if columns is None else weights[columns], weights[-1]

    def clip_features(self, X: np.ndarray) -> np.ndarray:
        """Return `X` with its outliers clipped, or the same array if it has none."""
        rms = self.layouts.carry.fields.state.learner.leaf_state.scaling.value_rms
        rms = rms.view(self.packed_carry).reshape(-1, X.shape[1] + 1).max(axis=0)[:-1]
        if not extrapolation.find_outliers(X, extrapolation.MIN_THRESHOLD_RATIO * rms).any():
            return X  # This avoids a compiled call for most rows.
        thresholds, limits = np.asarray(_compile_limits(self.config)(self.packed_carry))
        return np.where(extrapolation.find_outliers(X, thresholds), np.copysign(limits, X), X)

    def set_weights(self, columns: np.ndarray, coefficients: np.ndarray, intercept: Any) -> None:
        """Overwrite weights. The optimizer keeps such a change, and continues from it."""
        carry = self._copy_carry()
        weights = carry.get_served_params()
        previous = weights.copy()
        weights.T[columns], weights.T[-1] = coefficients, intercept
        if carry.serving is not None:
            for candidate in (carry.params, *carry.serving.get_shifted_fields()):
                candidate += weights - previous
            self.end_block()

    def reset_average(self) -> None:
        carry = self._copy_carry()
        carry.params_sum[...], carry.sum_error[...], self.averaged_round_count = 0, 0, 0

    def set_tracking(self, track: bool) -> None:
        """Change `track`. The learner must not be serving a mixture."""
        self._convert_carry(self.config._replace(track=track))

    def _convert_carry(self, config: DenseConfig) -> None:
        self._set_config(config, _compile_conversion(self.config, config)(self.packed_carry))

    def set_serving(self, options: ServingOptions | None) -> None:
        """Start, change or stop serving a mixture. A new horizon keeps the statistics so far."""
        self.serving_options, calibrates = options, bool(options and options.calibrates)
        config = self.config._replace(is_serving=options is not None, calibrates=calibrates)
        if config != self.config:
            self._convert_carry(config)
        if options:
            self._set_schedule_field("horizon", schedule.convert_horizon(options.horizon))

    def end_block(self) -> None:
        """Make the next row start a block."""
        if self.serving_options:
            self._set_schedule_field("block_rows_left", 0)

    def _set_schedule_field(self, name: str, value: Any) -> None:
        field = getattr(self.layouts.carry.fields.serving.mixture.schedule, name)
        if field.view(self.packed_carry) != value:
            self.packed_carry = self.packed_carry.copy()
            field.view(self.packed_carry)[...] = value

    def resize(self, feature_count: int, output_shape: tuple[int, ...]) -> None:
        """Add features or classes. A binary model's score becomes that of the second class."""
        old_carry, old_shape = (
            self.layouts.carry.unpack(self.packed_carry),
            self.config.weights_shape,
        )
        config = self.config._replace(weights_shape=(*output_shape, feature_count + 1))
        self._set_config(config, _compile_init(config)())
        # The index of each old weight among the flattened new weights.
        classes = np.arange(old_shape[0]) if len(old_shape) == 2 else np.array([len(output_shape)])
        columns = np.r_[: old_shape[-1] - 1, feature_count]
        indices = (classes[:, None] * (feature_count + 1) + columns).ravel()

        def embed_leaf(old: np.ndarray, new: np.ndarray) -> None:
            if old.shape == old_shape and new.shape == config.weights_shape:
                new.reshape(-1)[indices] = old.ravel()
            else:  # An axis whose size has changed indexes the flattened weights.
                sizes = zip(old.shape, new.shape, strict=True)
                new[np.ix_(*(np.arange(m) if m == n else indices for m, n in sizes))] = old

        jax.tree.map(embed_leaf, old_carry, self._copy_carry())

    def to_record(self) -> dict[str, Any]:
        carry = self.layouts.carry.unpack(self.packed_carry)
        return {"weights": carry.params, "state": records.to_record(carry.state)}

    def load_record(self, record: dict[str, Any]) -> None:
        carry = self._copy_carry()
        state = devices.call_on_cpu(upgrade_state, record["state"], carry.state)
        jax.tree.map(np.copyto, (carry.params, carry.state), (record["weights"], state))

    def to_serving_record(self) -> dict[str, Any] | None:
        """Return the state that `set_serving` added, as dictionaries of arrays."""
        if self.serving_options is None:
            return None
        state = self.layouts.carry.unpack(self.packed_carry).serving
        return {"options": self.serving_options._asdict(), "state": records.to_record(state)}

    def load_serving_record(self, record: dict[str, Any] | None) -> None:
        if record is not None:
            self.set_serving(ServingOptions.from_record(record["options"]))
            serving = self._copy_carry().serving
            state = devices.call_on_cpu(upgrade_state, record["state"], serving)
            jax.tree.map(np.copyto, serving, state)

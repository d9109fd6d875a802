"""PPO and DQN on CartPole, whose episodes last at most 500 steps and pay 1 for each."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.networks import models
from benchmarks.networks.training import Problem

HORIZON = 500
DISCOUNT = 0.99
EPISODES = 32  # played to score a policy


def _reset_carts(key: jax.Array, count: int) -> jax.Array:
    """Rows of position, velocity, angle, angular velocity and the episode's age."""
    return jax.random.uniform(key, (count, 5), minval=-0.05, maxval=0.05).at[:, 4].set(0)


def _step_carts(carts: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The carts 20 ms later, by the equations of Barto, Sutton and Anderson, and which fell."""
    _, velocity, angle, angular_velocity, _ = carts.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    thrust = (20.0 * actions - 10 + 0.05 * angular_velocity**2 * sin) / 1.1
    torque = (9.8 * sin - cos * thrust) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    change = 0.02 * jnp.stack(
        [velocity, thrust - 0.05 * torque * cos / 1.1, angular_velocity, torque], axis=-1
    )
    carts = carts + jnp.pad(change, ((0, 0), (0, 1)), constant_values=1)
    return carts, (jnp.abs(carts[:, 0]) > 2.4) | (jnp.abs(carts[:, 2]) > jnp.radians(12))


def _reset_finished_carts(
    carts: jax.Array, failed: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    done = failed | (carts[:, 4] >= HORIZON)
    return jnp.where(done[:, None], _reset_carts(key, len(carts)), carts), done


def _compute_mean_return(select_action: Any) -> jax.Array:
    def take_step(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        carts, active = carry
        carts, failed = _step_carts(carts, select_action(carts[:, :4], key))
        return (carts, active & ~failed), jnp.mean(active)

    first = _reset_carts(jax.random.key(0), EPISODES), jnp.ones(EPISODES, bool)
    return jnp.sum(jax.lax.scan(take_step, first, jax.random.split(jax.random.key(1), HORIZON))[1])


def _make_linear_schedule(steps: int) -> optax.Schedule:
    return optax.linear_schedule(1.0, 0.0, steps)


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        def apply_tower(outputs: int, gain: float) -> jax.Array:
            x = observations
            for _ in range(2):
                x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(gain))(x)

        return nn.log_softmax(apply_tower(2, 0.01)), apply_tower(1, 1.0)[..., 0]


def _select_action_values(table: jax.Array, actions: jax.Array) -> jax.Array:
    return jnp.where(actions == 1, table[..., 1], table[..., 0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(Problem):
    """Four carts, 128 steps, then four epochs of four minibatches with clipped gradients."""

    def initialize(self, key: jax.Array) -> tuple[Any, jax.Array]:
        init_key, run_key = jax.random.split(key)
        return ActorCritic().init(init_key, jnp.zeros((1, 4))), run_key

    def _collect_rollout(
        self, params: Any, carts: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, tuple]:
        def take_step(carts: jax.Array, key: jax.Array) -> tuple[jax.Array, tuple]:
            act_key, reset_key = jax.random.split(key)
            policy, value = ActorCritic().apply(params, carts[:, :4])
            actions = jax.random.categorical(act_key, policy)
            next_states, done = _reset_finished_carts(*_step_carts(carts, actions), reset_key)
            return next_states, (
                carts[:, :4],
                actions,
                _select_action_values(policy, actions),
                value,
                done,
            )

        def accumulate_advantage(carry: tuple, row: tuple) -> tuple[tuple, jax.Array]:
            (advantage, next_value), (value, done) = carry, row
            advantage = 1 - value + DISCOUNT * ~done * (next_value + 0.95 * advantage)
            return (advantage, value), advantage

        carts, (*rollout, values, done) = jax.lax.scan(take_step, carts, jax.random.split(key, 128))
        last = jnp.zeros(4), ActorCritic().apply(params, carts[:, :4])[1]
        advantages = jax.lax.scan(accumulate_advantage, last, (values, done), reverse=True)[1]
        columns = *rollout, advantages, advantages + values
        return carts, tuple(column.reshape(512, *column.shape[2:]) for column in columns)

    def _compute_loss(self, params: Any, batch: tuple) -> jax.Array:
        observations, actions, old, advantages, targets = batch
        policy, values = ActorCritic().apply(params, observations)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = jnp.exp(_select_action_values(policy, actions) - old)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        entropy = -jnp.sum(jnp.exp(policy) * policy, axis=-1)
        return jnp.mean(0.25 * (values - targets) ** 2 - gain - 0.01 * entropy)

    def train(self, optimizer: optax.GradientTransformation, params: Any, draws: Any) -> tuple:
        optimizer = optax.chain(optax.clip_by_global_norm(0.5), optimizer)

        def run_iteration(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
            params, state, carts = carry
            play_key, order_key = jax.random.split(key)
            carts, columns = self._collect_rollout(params, carts, play_key)

            def take_step(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
                grads = jax.grad(self._compute_loss)(
                    carry[0], tuple(column[rows] for column in columns)
                )
                updates, state = optimizer.update(grads, carry[1], carry[0])
                return (optax.apply_updates(carry[0], updates), state), None

            epochs = jnp.tile(jnp.arange(512), (4, 1))
            rows = jax.random.permutation(order_key, epochs, 1, independent=True).reshape(16, -1)
            return (*jax.lax.scan(take_step, (params, state), rows)[0], carts), None

        first = params, optimizer.init(params), _reset_carts(draws, 4)
        return jax.lax.scan(run_iteration, first, jax.random.split(draws, self.steps // 16))[0][:2]

    def evaluate(self, params: Any) -> jax.Array:
        def select_action(observations: jax.Array, key: jax.Array) -> jax.Array:
            return jax.random.categorical(key, ActorCritic().apply(params, observations)[0])

        return -_compute_mean_return(select_action)


Q_NETWORK = models.MLP((64, 64, 2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(Problem):
    """Ten carts move between steps. The target network is renewed every 50 steps."""

    def initialize(self, key: jax.Array) -> tuple[Any, jax.Array]:
        init_key, run_key = jax.random.split(key)
        return Q_NETWORK.init(init_key, jnp.zeros((1, 4))), run_key

    def _compute_loss(self, params: Any, target: Any, rows: jax.Array) -> jax.Array:
        observations, next_states, actions, failed = (
            rows[:, :4],
            rows[:, 4:8],
            rows[:, 8],
            rows[:, 9],
        )
        targets = 1 + DISCOUNT * (1 - failed) * jnp.max(
            Q_NETWORK.apply(target, next_states), axis=-1
        )
        return jnp.mean(
            (_select_action_values(Q_NETWORK.apply(params, observations), actions) - targets) ** 2
        )

    def train(self, optimizer: optax.GradientTransformation, params: Any, draws: Any) -> tuple:
        exploration = optax.linear_schedule(1.0, 0.05, self.steps // 2)

        def take_step(carry: tuple, draw: tuple) -> tuple[tuple, None]:
            (params, state, target, carts, replay_buffer), (count, key) = carry, draw
            act_key, reset_key, rows_key = jax.random.split(key, 3)
            greedy = jnp.argmax(Q_NETWORK.apply(params, carts[:, :4]), axis=-1)
            explore = jax.random.bernoulli(act_key, exploration(count) / 2, greedy.shape)
            actions = jnp.where(explore, 1 - greedy, greedy)
            next_states, failed = _step_carts(carts, actions)
            transitions = jnp.column_stack([carts[:, :4], next_states[:, :4], actions, failed])
            replay_buffer = jax.lax.dynamic_update_slice(
                replay_buffer, transitions, (10 * count, 0)
            )
            rows = jax.random.randint(rows_key, (64,), 0, 10 * count + 10)
            grads = jax.grad(self._compute_loss)(params, target, replay_buffer[rows])
            updates, state = optimizer.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            target = optax.periodic_update(params, target, count, 50)
            return (
                params,
                state,
                target,
                _reset_finished_carts(next_states, failed, reset_key)[0],
                replay_buffer,
            ), None

        replay_buffer = jnp.zeros((10 * self.steps, 10))
        first = params, optimizer.init(params), params, _reset_carts(draws, 10), replay_buffer
        draws = jnp.arange(self.steps), jax.random.split(draws, self.steps)
        return jax.lax.scan(take_step, first, draws)[0][:2]

    def evaluate(self, params: Any) -> jax.Array:
        return -_compute_mean_return(
            lambda observations, key: jnp.argmax(Q_NETWORK.apply(params, observations), axis=-1)
        )


def make_ppo() -> Problem:
    return PPO(steps=16 * 150, decay=_make_linear_schedule)


def make_dqn() -> Problem:
    return DQN(steps=5000, decay=_make_linear_schedule)

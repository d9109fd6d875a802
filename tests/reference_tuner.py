"""The tuner around SGD in plain NumPy, as docs/tuner.md states it."""

from types import SimpleNamespace

import numpy as np

from tests.tuner_helpers import update_recent_mean


class ScalarLearner:
    def __init__(self, point):
        self.rates = 2.0 ** np.arange(-2, 2)
        self.points, self.weights = np.full(4, point), self.rates**-2
        self.mean_square, self.count = 0, 0

    @property
    def point(self):
        return np.average(self.points, weights=self.weights * self.rates)

    def update(self, slope, extra, weight, direction_weights, lower, upper):
        if slope * weight == 0:
            return
        self.count += 1
        self.mean_square = update_recent_mean(self.mean_square, slope**2, self.count, 1000)
        terms = slope / np.sqrt(self.mean_square), 0.2 * np.clip(self.point, -1, 1) + extra
        z = weight * sum(term * direction_weights[int(term > 0)] for term in terms)
        e = np.clip(self.rates * (self.point - self.points) * z, -0.5, 0.5)
        step = (1 - 2 * e) * z / (self.rates * (6 + min(self.count, 1000)))
        self.points = np.clip(self.points - step, lower, upper)
        self.weights *= np.exp(e - e**2)


def compute_statistics(slopes, distances):
    """Returns the statistics of the non-zero slopes."""
    irregularity, mean_square, logs, last, last_change = 0.3, 0, [], 0, 0
    similarity = rotation_count = 0
    is_game, noise_share, trend = False, 1, 1
    pairs = [(h, distance) for h, distance in zip(slopes, distances, strict=True) if h]
    for n, (h, distance) in enumerate(pairs, 1):
        is_stale = similarity > max(5 / (n + 4), 1 / 1000)
        rotation_count += is_stale * noise_share * min(trend, 1) ** noise_share
        is_game |= rotation_count > 0.35 * max(n, 200)
        value = 2 * h * last / (h**2 + last**2) if max(h, last) >= 0 else 0
        similarity = update_recent_mean(similarity, value, n, 1000)
        change = h - last
        value = 1 - 2 * abs(change * last_change) / (change**2 + last_change**2)
        irregularity = update_recent_mean(irregularity, value, n)
        mean_square = update_recent_mean(mean_square, (h / distance) ** 2, n, 1000)
        last, last_change = h, change
        logs.append(np.log(mean_square))
        noise_share = min(1, irregularity / 0.3) ** 2
        trend = np.sqrt(mean_square / np.exp(np.mean(logs)))
    return SimpleNamespace(
        noise_share=noise_share,
        trend=trend,
        last_slope=last,
        staleness=max(similarity, 0),
        is_game=is_game,
    )


def generate_updates(weight_scale, grads, multipliers, average):
    """Yields a list of updates for each step. `grads` has a stack of gradients for each leaf."""
    shared, leaves = ScalarLearner(np.log(0.05)), [ScalarLearner(0.0) for _ in grads]
    displacements = [np.zeros(stack.shape[1:]) for stack in grads]
    floor, growth, mean_log_size = 2 * np.log(0.05), np.ones(len(grads)), 0
    total_slopes, distances, limit_weight = [], [], 0
    for t, multiplier in enumerate(multipliers, 1):
        step_grads = [stack[t - 1].astype(float) for stack in grads]
        weight = multiplier / max(multipliers[:t])
        constant_count = np.sum(np.cumprod(multipliers[:t] == multipliers[0]))
        statistics = compute_statistics(total_slopes, distances)
        noise_share, last_slope = statistics.noise_share, statistics.last_slope

        size = sum(np.sum(g**2) for g in step_grads) / sum(np.sum(abs(g)) for g in step_grads)
        mean_log_size = update_recent_mean(mean_log_size, np.log(size), t, 1000)
        rate = 0.05 * weight_scale * t / (t + 6)
        rate *= min(0.3 / np.exp(mean_log_size), 1 / size)
        annealing = max(1 / 9, 100 / (100 + constant_count)) ** (0.25 if average else 0.5)
        is_limited = t <= 40 or multiplier > max(multipliers[: t - 1]) or statistics.is_game
        limit_weight = update_recent_mean(limit_weight, is_limited, t)
        discounted = np.maximum(growth * min(statistics.trend, 1) ** (noise_share / 2), 1)
        factors = np.exp(shared.point) * discounted ** [leaf.point for leaf in leaves]
        excess = np.maximum((1.5 if average else 3) * factors / np.maximum(discounted / 9, 1), 1)
        rates = weight * annealing * rate * factors / excess**limit_weight

        drift = 0.05 * statistics.staleness
        drift = 1 if t == 2 else 0.5 if shared.point < floor + 1 else drift
        displacements = [(1 - drift) * d for d in displacements]
        shrinkage = (0.25 if average else 0.5 * annealing) * weight * noise_share / (t + 6)
        rows = list(zip(rates, step_grads, displacements, strict=True))
        updates = [-rate * g - shrinkage * d for rate, g, d in rows]
        yield updates

        slopes = [np.sum(g * d) for _, g, d in rows]
        total_slopes.append(sum(slopes))
        distances.append(np.sqrt(sum(np.sum(d**2) for d in displacements)))
        rms = np.sqrt([np.mean(d**2) for d in displacements])
        growth = np.maximum(growth, rms / weight_scale)
        trend = compute_statistics(total_slopes, distances).trend
        increase_weight = np.clip(trend ** (-2 * t / (t + 100)), 1 / 3, 1)
        product = max(sum(slopes) * last_slope, 0)
        similarity = product and 2 * product / (sum(slopes) ** 2 + last_slope**2)
        direction_weights = increase_weight, 1 - (1 - noise_share) * similarity
        is_oscillating = constant_count == t and sum(slopes) * last_slope < 0
        cap = np.log(3 * (100 / (100 + t)) ** 0.25)
        extra = is_oscillating * max(1 - noise_share / 0.09, 0)
        shared.update(sum(slopes), extra, weight, (increase_weight, 1), floor, cap)
        for leaf, slope in zip(leaves, slopes, strict=True):
            leaf.update(slope, 0, weight, direction_weights, 0, 1)
        displacements = [d + u for d, u in zip(displacements, updates, strict=True)]

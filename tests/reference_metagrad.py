"""`metagrad()` as docs/metagrad.md states it, in plain NumPy, for dense rows from zero weights.

Every slave is stored and updated separately, and the stationary covariances are inverted directly.
"""

import numpy as np

RADII = 4.0 ** np.arange(-8, 24)
# Each family's radii. The third family, the Kalman filter, has 2 in place of 4.
FAMILY_RADII = np.array([RADII, RADII, np.where(RADII == 4, 2, RADII), RADII])
PRIOR_WIDTHS, PRIOR_WEIGHTS = [2.5, 1 / 3], [0.3, 1.0, 0.003, 0.1]


class Average:
    def __init__(self, power, recency=1, first=None):
        self.power, self.recency = power, recency
        self.count, self.value = (0, 0.0) if first is None else (1, first)

    def add(self, x):
        """Returns the factor by which x was clipped."""
        self.count += 1
        clipped = min(x, (64 + self.count / 4) ** (1 / self.power) * (self.value or x))
        step = self.recency / (self.count + self.recency - 1)
        mean = (1 - step) * self.value**self.power + step * clipped**self.power
        self.value = mean ** (1 / self.power)
        return clipped / x


class FeatureRms(Average):
    period, outlier_count, is_all_small, was_reset = 32, 0, True, False

    def add(self, x):
        ratio = 64 if self.recency == 1 and self.count < 256 else 8
        self.is_all_small &= ratio * x < self.value or not self.count
        is_outlier = x > 4 * self.value > 0
        if self.count == 1:
            self.value = min(self.value, 8 * x)
        clip_factor = super().add(x)
        if self.recency == 1:
            self.outlier_count += int(is_outlier) + int(clip_factor < 1)
        ends_period = self.count % self.period == 0
        if self.recency > 1:
            ends_period = self.count in 32 * 4 ** np.arange(6)
        is_reset = (ends_period and self.is_all_small) or self.outlier_count >= 8
        self.was_reset = is_reset or self.count == 2
        if is_reset:
            self.period *= 4 if self.is_all_small else 1
            self.value, self.count, clip_factor = x, 1, 1
        if is_reset or ends_period:
            self.is_all_small = True
        if is_reset or self.count % 32 == 0:
            self.outlier_count = 0
        return clip_factor


class Detector:
    def __init__(self, track):
        self.track, self.last_size, self.max_norm = track, 0, 0
        self.mean, self.rms = Average(1), Average(2)
        self.run, self.timeout, self.pre_fall_mean, self.restart_count = 0, 16, 0, 0
        self.origin_sizes, self.min_origin_mean, self.origin_lead = [], 0, 0

    def add(self, size, origin_size, norm, is_inward, informed, is_saturated):
        """Returns 0, or for a restart the factor by which the size has risen, at least 1."""
        had_full_lead = self.origin_lead == 16
        favours_origin = 4 * max(origin_size, self.min_origin_mean) < size
        self.origin_lead = np.clip(self.origin_lead + (1 if favours_origin else -1), 0, 16)
        mean, rms, count = self.mean.value or size, self.rms.value or size, self.mean.count
        is_steady, self.last_size = size / 4 < self.last_size < 4 * size, size
        self.max_norm = max(self.max_norm, norm)
        ratio = size / mean
        if 64 * norm < self.max_norm and not informed:
            ratio = 0
        evidence = 2 * is_inward
        if not (informed or self.restart_count):
            evidence = (evidence or (1 if is_steady else -2)) - 4 * ratio
        run = max(self.run, 0) + evidence - 4 * ratio
        if run <= 0:
            is_settled = (not self.pre_fall_mean or count > 1024) and rms < 4 * mean
            self.timeout = max(self.timeout * (1 - is_settled / 256), 4 * self.run, 16)
        is_large = size > 4 * rms
        self.max_norm *= not is_large
        self.run = (
            min(self.run, 0) - 1
            if size > (4 if self.track else 64) * rms**2 / mean
            else self.run + 1
            if self.run < 0
            else max(run, 0)
        )
        is_refuted = is_large and size > self.pre_fall_mean > 0 and count + 1 < 64 * self.timeout
        has_fallen = self.run >= max(self.timeout, 0 if self.track else (count + 1) ** 0.5)
        has_fallen |= had_full_lead and size > 64 * self.min_origin_mean > 0
        is_forced = is_saturated and (self.pre_fall_mean or not self.restart_count)
        if not (has_fallen or self.run <= -8 or is_refuted or is_forced):
            self.mean.add(size)
            self.rms.add(size)
            self.origin_sizes.append(origin_size)
            if count >= 1024:
                origin_mean = np.mean(self.origin_sizes)
                self.min_origin_mean = min(self.min_origin_mean or np.inf, origin_mean)
            return 0
        self.returns_to_origin = has_fallen and self.origin_lead >= 8
        self.origin_sizes, self.origin_lead = [origin_size], 0
        if has_fallen:
            self.pre_fall_mean = max(self.pre_fall_mean, mean)
        if is_refuted:
            self.pre_fall_mean, self.timeout = 0, 4 * self.timeout
        if self.run <= -8:
            self.timeout = 16
        self.mean, self.rms = Average(1, first=size), Average(2, first=size)
        self.run, self.max_norm, self.restart_count = 0, 0, self.restart_count + 1
        return max(size / mean, 1)


class Baseline:
    def __init__(self):
        self.rounds, self.lowest, self.level = [], (np.inf, 0), 0

    def add(self, loss, slope):
        """Returns the factor by which the new level changes the earlier losses' mean."""
        old_mean, old_level = np.mean([x for x, _ in self.rounds] or [0]), self.level
        self.rounds.append((loss, slope**2))
        if loss < self.lowest[0]:
            self.lowest = loss, slope
        (min_loss, min_slope), (mean, mean_square) = self.lowest, np.mean(self.rounds, axis=0)
        excess = max((1 + 64 / len(self.rounds) ** 2) * (mean - min_loss), 2 * min_slope)
        if min_slope**2 < (1 - 1e-8) * mean_square and mean > min_loss:
            excess = min_slope**2 / (mean_square - min_slope**2) * (mean - min_loss)
        level = min_loss - excess
        self.level = level if 2 * level > mean else 0
        return max((old_mean - self.level) / (old_mean - old_level), 1 / 16) if old_mean else 1


class ReferenceLearner:
    def __init__(self, size, informed, track):
        self.informed, self.family_count = informed, 4 if track else 2
        self.feature_rms = [FeatureRms(2, 1 if informed else 4) for _ in range(size)]
        self.slope, self.loss, self.distance = Average(2), Average(1), 0
        self.scales, self.max_magnitudes, self.gradient_sums = np.zeros((3, size))
        self.floor_reductions, self.origin = np.zeros((2, size))
        decay, max_radius, self.fixed_share = (1.5, 4, 0.5) if informed else (0.25, np.inf, 0.03)
        radii = np.where(RADII > 1, RADII**-decay, RADII**3) * (max_radius >= RADII)
        self.prior = np.outer(PRIOR_WEIGHTS[: self.family_count], radii)
        self.prior /= self.prior.sum()
        self.detector, self.baseline = Detector(track), Baseline()
        self.round_count = self.restart_step = self.floor_decay = 0
        self.radii = FAMILY_RADII[: self.family_count]
        self.start_slaves(np.zeros(size))

    def start_slaves(self, point):
        *self.precisions, self.kalman_covariance = np.tile(np.eye(len(point)), (3, 1, 1))
        self.slaves = np.tile(point, (self.family_count, len(RADII), 1))
        if not (self.informed and self.detector.restart_count):
            self.weights = self.prior
        self.squared_regret_sums = self.radii**2
        self.radius = self.curvature_sum = 0

    def restart(self, w, gradient, loss, slope, rise):
        point = self.get_point()
        if self.informed:
            point *= not self.detector.returns_to_origin
            self.baseline.rounds = [(loss, slope**2)]
            loss -= self.baseline.level
            for rms in self.feature_rms:
                rms.count = min(rms.count, 32)
        else:
            self.origin = self.origin + point / self.scales
            self.restart_step = rise * np.linalg.norm(self.origin - w)
            self.feature_rms = [FeatureRms(2, 4, first=abs(g)) for g in gradient]
            self.max_magnitudes = np.abs(gradient)
            self.scales, self.gradient_sums, point = np.zeros((3, len(w)))
            loss = slope = 1
        self.slope, self.loss = Average(2, first=slope), Average(1, first=loss)
        self.distance, self.round_count = loss / slope, 1
        self.start_slaves(point)

    def get_tilted_weights(self):
        tilted_weights = self.weights / np.sqrt(self.squared_regret_sums)
        return tilted_weights / tilted_weights.sum()

    def get_point(self):
        return np.einsum("fk,fkd->d", self.get_tilted_weights(), self.slaves)

    def predict(self, x):
        weights = self.get_point() / np.where(self.scales > 0, self.scales, 1)
        if not (self.informed and self.distance):
            return self.origin + weights
        typical, counts = np.array([(rms.value, rms.count) for rms in self.feature_rms]).T
        limits = np.clip(abs(weights) * typical / self.distance, 4, (64 + counts / 4) ** 0.5)
        return weights * np.minimum(1, limits * typical / abs(x))

    def get_covariance(self, family):
        return PRIOR_WIDTHS[family] ** 2 * np.linalg.inv(self.precisions[family])

    def update_scales(self, targets, may_decrease, is_clipped=False):
        is_stale = (targets > 1.5 * self.scales) | (may_decrease & (1.5 * targets < self.scales))
        new = np.where(is_stale, targets, self.scales)
        changes, min_increase = new / np.where(self.scales > 0, self.scales, new), np.inf
        if self.informed and self.detector.restart_count:
            min_increase = 1 if is_clipped else 8
        elif self.radius:
            min_increase = 1
        ratios = np.where(changes > min_increase, 1 / changes, 1)
        self.slaves *= np.where(changes > min_increase, 1, changes)
        for family in (0, 1) if self.informed else ():
            covariance = self.get_covariance(family) / PRIOR_WIDTHS[family] ** 2
            growth = np.where(changes < 1, np.diag(covariance) ** -0.5, 1)
            self.precisions[family] = np.linalg.inv(growth[:, None] * covariance * growth)
        # Each slave is Σ times a sum over the rounds, whose terms are rescaled like the features.
        previous = [np.linalg.inv(self.get_covariance(family)) for family in (0, 1)]
        self.precisions = [
            ratios[:, None] * precision * ratios + np.diag(1 - ratios**2)
            for precision in self.precisions
        ]
        for family in range(self.family_count):
            sums = self.slaves[family] @ previous[family % 2]
            self.slaves[family] = (sums * ratios) @ self.get_covariance(family % 2)
        growth = np.minimum(1 / ratios, np.diag(self.kalman_covariance) ** -0.5)
        self.scales, self.kalman_covariance = new, growth[:, None] * self.kalman_covariance * growth

    def factor_with_features(self, gradient, x):
        shrinkage = (
            min(rms.add(abs(value)) for rms, value in zip(self.feature_rms, x, strict=True)) ** 2
        )
        targets = np.array([rms.value for rms in self.feature_rms])
        was_reset, periods = np.array([(rms.was_reset, rms.period) for rms in self.feature_rms]).T
        has_decayed = (1.5**2 * targets < self.scales) & (periods == 32)
        self.update_scales(targets, (was_reset > 0) | has_decayed, is_clipped=shrinkage < 1)
        scaled = shrinkage**2 * gradient / self.scales
        slope = np.abs(scaled).max() / np.abs(shrinkage * x / self.scales).max()
        return slope, scaled / slope, shrinkage**2

    def factor_without_features(self, gradient):
        magnitudes = np.abs(gradient)
        if self.round_count:
            limits = [(64 + rms.count / 4) ** 0.5 * rms.value for rms in self.feature_rms]
            gradient = gradient * min(
                1, max(*limits, 1.5 * self.max_magnitudes.max()) / magnitudes.max()
            )
            magnitudes = np.abs(gradient) / min(1, np.max(np.abs(gradient) / self.max_magnitudes))
        for i, rms in enumerate(self.feature_rms):
            self.gradient_sums[i] += rms.add(abs(gradient[i])) * gradient[i] / rms.value
            if rms.was_reset and rms.count == 1:
                self.gradient_sums[i] = 0
            if rms.was_reset:
                self.max_magnitudes[i] = min(
                    self.max_magnitudes[i], (64 + rms.count / 4) ** 0.5 * magnitudes[i]
                )
            self.max_magnitudes[i] = max(self.max_magnitudes[i], magnitudes[i])
            if abs(self.gradient_sums[i]) > 5 * rms.count**0.5:
                self.gradient_sums[i], self.floor_reductions[i] = (
                    0.8 * self.gradient_sums[i],
                    self.floor_reductions[i] + 1,
                )
        self.floor_reductions += self.floor_decay
        floor = np.maximum(8.0**-self.floor_reductions / 4, 1e-12)
        self.update_scales(np.maximum(self.max_magnitudes, floor * self.max_magnitudes.max()), True)
        slope = np.abs(gradient / self.scales).max()
        return slope, gradient / self.scales / slope

    def estimate_radius(self, w, x):
        rms = np.array([rms.value for rms in self.feature_rms])
        unit = x @ x / np.linalg.norm(x / self.scales) * self.slope.value / self.loss.value
        max_step = min(np.exp(np.mean(np.log(rms))) / np.mean(rms**2) ** 0.5, 0.5)
        radius = min(max_step * unit, 0.5 / self.loss.value)
        if not self.restart_step:
            return radius
        lower = radius / 100 if self.detector.restart_count == 1 else 0
        return min(
            max(self.restart_step * unit, lower), max(radius, np.linalg.norm(w) / 100 * unit)
        )

    def update(self, w, gradient, loss, x):
        if self.informed:
            slope, x, weight = self.factor_with_features(gradient, x)
            raw_slope = slope / weight**0.5
            factor = self.baseline.add(loss, raw_slope)
            self.loss.value, self.distance = factor * self.loss.value, factor * self.distance
            distance = weight * (loss - self.baseline.level) / slope
            size = (loss - self.baseline.level) ** 0.5
            origin_size = size * abs(1 - gradient @ w / (2 * size**2))
        else:
            (slope, x), distance = self.factor_without_features(gradient), 1
            size = origin_size = raw_slope = np.abs(gradient).max()
        is_saturated = np.sum(self.get_tilted_weights() * self.radii) > RADII[-2]
        signals = abs(w).max(), gradient @ w >= 0, self.informed, is_saturated
        rise = self.detector.add(size, origin_size, *signals)
        self.learn_round(w, slope, x, distance, updates_master=not rise)
        if rise:
            self.restart(w, gradient, loss, raw_slope, rise)

    def learn_round(self, w, slope, x, distance, updates_master):
        self.round_count += 1
        slope *= self.slope.add(slope)
        relative = slope / self.slope.value
        if self.informed and self.round_count > 1:
            distance = min(distance, 16 * max(1, relative) * self.loss.value / self.slope.value)
        self.loss.add(slope * distance)
        if self.round_count == 1:
            return
        linear = relative * self.loss.value / self.slope.value
        curvature = min(linear / distance, 16 * max(1, relative**2))
        self.distance += 4 / (self.round_count + 2) * (distance - self.distance)
        if not self.radius:
            self.radius, self.floor_decay = (
                2 if self.informed else self.estimate_radius(w, x),
                1 / 16,
            )

        predictions, master_prediction = self.slaves @ x, self.get_point() @ x
        prediction = (w * self.scales) @ x if self.informed else master_prediction
        regrets = (linear + curvature * (master_prediction - prediction) / 2) * (
            master_prediction - predictions
        )
        regrets = np.clip(regrets / (self.radius * self.distance**2), -1e15, 1e15)
        if updates_master:
            self.squared_regret_sums = self.squared_regret_sums + regrets**2
            weights = self.weights * np.exp(regrets / np.sqrt(self.squared_regret_sums))
            share = self.fixed_share / self.round_count
            self.weights = (1 - share) * weights / weights.sum() + share * self.prior

        self.curvature_sum += curvature
        previous = [self.get_covariance(0), self.get_covariance(1), 64**2 * self.kalman_covariance]
        previous.append((1 + self.curvature_sum / 20) * previous[1])
        for family in range(self.family_count):
            direction = previous[family] @ x / (1 + curvature * x @ previous[family] @ x)
            derivatives = curvature * (predictions[family] - prediction)
            derivatives += self.radii[family] * self.radius * linear
            self.slaves[family] -= np.outer(derivatives, direction)
        for precision, width in zip(self.precisions, PRIOR_WIDTHS, strict=True):
            precision += width**2 * curvature * np.outer(x, x)
        posterior = np.linalg.inv(
            np.linalg.inv(self.kalman_covariance) + 64**2 * curvature * np.outer(x, x)
        )
        self.kalman_covariance = posterior + curvature / 1000 * (np.eye(len(x)) - posterior)


def run_linear(X, y, loss, informed, track):
    """Returns the loss in each round. `loss` returns a prediction's loss and its derivative."""
    learner, losses = ReferenceLearner(X.shape[1], informed, track), []
    for x, target in zip(X, y, strict=True):
        w = learner.predict(x)
        value, derivative = loss(w @ x, target)
        if derivative:
            learner.update(w, derivative * x, value, x)
        losses.append(value)
    return np.array(losses)

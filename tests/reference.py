"""The paper's algorithms in plain NumPy: a dictionary of slaves, dense matrices, SciPy's solvers.

A domain is a pair of functions, `project(point, covariance, x)` and `compute_range(w, g, x)`.
"""

import math
from types import SimpleNamespace

import numpy as np
from scipy import optimize, special


def make_ball(radius):
    def project(point, covariance, x):
        if np.linalg.norm(point) <= radius:
            return point
        values, axes = np.linalg.eigh(covariance)

        def solve_system(multiplier):
            return axes @ (axes.T @ point / (1 + multiplier * values))

        upper_limit = np.linalg.norm(point) / radius / values.min()
        root = optimize.brentq(
            lambda m: np.linalg.norm(solve_system(m)) - radius, 0, upper_limit, xtol=1e-300
        )
        return solve_system(root)

    return project, lambda w, g, x: radius * np.linalg.norm(g) + abs(w @ g)


def _compute_whitener(covariance):
    return np.linalg.inv(np.linalg.cholesky(covariance))


def make_box(lower, upper):
    def project(point, covariance, x):
        if np.all((lower <= point) & (point <= upper)):
            return point
        if len(point) == 1:
            return np.clip(point, lower, upper)
        A = _compute_whitener(covariance)
        return optimize.lsq_linear(A, A @ point, (lower, upper), method="bvls", tol=1e-15).x

    def compute_range(w, g, x):
        extremes = (lower - w) * g, (upper - w) * g
        return max(np.maximum(*extremes).sum(), -np.minimum(*extremes).sum())

    return project, compute_range


def make_simplex():
    def project(point, covariance, x):
        # On the simplex A(w − point) = Bw, and min ‖Bv‖² + (Σv − 1)² over v ≥ 0 is a multiple of w.
        B = _compute_whitener(covariance) @ (np.eye(len(point)) - point[:, None])
        v = optimize.nnls(np.vstack([B, np.ones(len(point))]), np.r_[0 * point, 1])[0]
        return v / v.sum()

    return project, lambda w, g, x: np.abs(g - w @ g).max()


def make_prediction_bound(limit):
    def project(point, covariance, x):
        z = point @ x
        if abs(z) <= limit:
            return point
        return point - (z - np.clip(z, -limit, limit)) * (covariance @ x) / (x @ covariance @ x)

    return project, lambda w, g, x: (limit + abs(w @ x)) * abs(g @ x) / (x @ x)


class ReferenceMetaGrad:
    """Full MetaGrad, or with `rank`, a sketch that resets each slave's Σ when compressed."""

    def __init__(self, origin, domain, sigma, rank=None, slot_count=math.inf):
        self.origin, self.sigma, self.rank, self.slot_count = origin, sigma, rank, slot_count
        self.project, self.compute_range = domain
        self.B = self.S = self.Q = self.B_epoch = 0.0
        self.slaves, self.rows = {}, []

    def predict(self, x=None):
        rates = []
        if self.B > 0:
            max_exponent = math.floor(math.log2(1 / (2 * self.B)))
            while len(rates) < self.slot_count and 2.0 ** (max_exponent - len(rates)) >= 0.5 / (
                self.S + self.B
            ):
                rates.append(2.0 ** (max_exponent - len(rates)))
        self.slaves = {eta: self.slaves.get(eta) or self._init_slave() for eta in rates}
        for slave in self.slaves.values():
            slave.w = self.project(slave.w, slave.covariance, x)
        self.x, self.w = x, self.origin
        if rates:
            tilted_weights = [slave.p * eta for eta, slave in self.slaves.items()]
            self.w = np.average([slave.w for slave in self.slaves.values()], 0, tilted_weights)
        return self.w

    def _init_slave(self):
        return SimpleNamespace(
            w=self.origin, covariance=self.sigma**2 * np.eye(len(self.origin)), p=1
        )

    def update(self, g):
        b = self.compute_range(self.w, g, self.x)
        B = max(self.B, b)
        if self.rank and self.rank < len(g):
            self._update_sketch(g)
        old_total = sum(slave.p for slave in self.slaves.values())
        for eta, slave in self.slaves.items():
            r = (self.w - slave.w) @ g
            e = eta * r * self.B / B
            slave.p *= math.exp(e - e * e)
            product = slave.covariance @ g
            slave.covariance -= np.outer(product, product) / (0.5 / eta**2 + g @ product)
            slave.w = slave.w - eta * (1 - 2 * eta * r) * slave.covariance @ g
        new_total = sum(slave.p for slave in self.slaves.values())
        if B == 0:
            return
        self.S, self.Q, self.B = self.S + min(b, self.B), self.Q + b / B, B
        new_epoch = self.B_epoch * self.Q < B
        self.B_epoch = B if new_epoch else self.B_epoch
        for slave in self.slaves.values():
            slave.p = 1 if new_epoch else slave.p * old_total / new_total

    def _update_sketch(self, g):
        if len(self.rows) == 2 * (self.rank + 1):
            _, values, axes = np.linalg.svd(self.rows, full_matrices=False)
            S = (np.sqrt(values[: self.rank] ** 2 - values[self.rank] ** 2) * axes[: self.rank].T).T
            self.rows = list(S)
            for eta, slave in self.slaves.items():
                precision = np.eye(len(g)) / self.sigma**2 + 2 * eta**2 * S.T @ S
                slave.covariance = np.linalg.inv(precision)
        self.rows.append(g)


class ReferenceCoordinate:
    """One one-dimensional MetaGrad for each coordinate."""

    def __init__(self, origin, lower, upper, sigma, slot_count=math.inf):
        boxes = map(make_box, *np.broadcast_arrays(lower, upper, origin)[:2])
        origins = origin[:, None]
        self.learners = [
            ReferenceMetaGrad(w, b, sigma, slot_count=slot_count)
            for w, b in zip(origins, boxes, strict=True)
        ]

    def predict(self, x=None):
        return np.concatenate([learner.predict() for learner in self.learners])

    def update(self, g):
        for learner, entry in zip(self.learners, g[:, None], strict=True):
            learner.update(entry)


# Each returns the loss and its derivative in the prediction.
LOSSES = {
    "hinge": lambda p, y: (max(0, 1 - y * p), -y * (y * p < 1)),
    "logistic": lambda p, y: (np.logaddexp(0, -y * p), -y * special.expit(-y * p)),
    "absolute": lambda p, y: (abs(p - y), np.sign(p - y)),
    "squared": lambda p, y: ((p - y) ** 2, 2 * (p - y)),
}


def run_linear(learner, X, y, loss):
    losses = []
    for x, target in zip(X, y, strict=True):
        value, slope = LOSSES[loss](learner.predict(x) @ x, target)
        learner.update(slope * x)
        losses.append(value)
    return np.array(losses)

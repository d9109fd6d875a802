"""Time each workload in a process of its own: `python -m benchmarks.speed [section ...]`."""

import argparse
import itertools
import multiprocessing
import os

import jax

from benchmarks.speed import steps, streams
from benchmarks.speed.measurement import get_device_kind, measure_case
from benchmarks.speed.vowpal_wabbit import measure_vowpal_wabbit

ONLINE_OPTIMIZERS = [
    "metagrad",
    "track=False",
    "rank=0",
    "full",
    "sketch",
    "coordinate",
    "ogd",
    "metagrad_adamw",
]
NETWORK_OPTIMIZERS = [
    "metagrad_adamw",
    "adamw",
    "prodigy",
    "mechanic",
    "metagrad_soap",
    "metagrad_muon",
    "muon",
]
ESTIMATORS = ["MetaGradClassifier", "SGDClassifier"]
LINEAR_SIZES, DENSE_SIZES = [14, 124], [10, 31, 50, 77, 110, 128, 200, 256]
SPARSE_DATASETS = ["sms_spam", "rt_polarity", "rcv1", "movie_reviews", "amazon_access"]
# Each entry is the product of workloads, optimizers and sizes.
SECTIONS: dict[str, list[tuple]] = {
    # A size's cases are consecutive, so that a change in the machine's speed affects them alike.
    "streams": [
        (workloads, names, [size])
        for size in DENSE_SIZES
        for workloads, names in (
            ([streams.prepare_run_linear], ["track=False", "metagrad"]),
            ([measure_vowpal_wabbit], ["--OjaNewton", "--coin"]),
        )
    ],
    "runners": [
        ([streams.prepare_run_linear], ONLINE_OPTIMIZERS[2:], LINEAR_SIZES),
        ([streams.prepare_run_online], [*ONLINE_OPTIMIZERS, "squint"], LINEAR_SIZES),
    ],
    "sparse": [
        ([streams.prepare_run_linear], ["metagrad"], [*SPARSE_DATASETS, "2^16", "2^24"]),
        ([measure_vowpal_wabbit], ["--coin"], SPARSE_DATASETS),
        ([streams.prepare_one_pass], ESTIMATORS, SPARSE_DATASETS[:2]),
        ([streams.prepare_river], ["MetaGradClassifier", "river"], SPARSE_DATASETS[:1]),
        ([streams.prepare_partial_fit, streams.prepare_predict], ESTIMATORS, ["2^10", "2^20"]),
        ([streams.prepare_one_pass], ESTIMATORS[:1], ["2^18/77"]),
    ],
    "estimators": [
        (
            [streams.prepare_one_pass, streams.prepare_partial_fit, streams.prepare_predict],
            ESTIMATORS,
            LINEAR_SIZES,
        ),
        (
            [streams.prepare_fit],
            ["alpha=0", "alpha=1e-3", "LogisticRegression"],
            [*LINEAR_SIZES, "sms_spam"],
        ),
    ],
    "river": [([streams.prepare_river], ["MetaGradClassifier", "river"], [10, 100])],
    "combiner": [([streams.prepare_combiner], ["fit", "partial_fit"], [5, 100])],
    "updates": [
        (
            [steps.prepare_jitted, steps.prepare_unjitted],
            [*ONLINE_OPTIMIZERS, "squint", "adamw"],
            LINEAR_SIZES,
        ),
        ([steps.prepare_vmapped], [*ONLINE_OPTIMIZERS, "squint", "adamw"], [14]),
    ],
    "networks": [([steps.prepare_network], NETWORK_OPTIMIZERS, [3 * 10**6, 10**7])],
    "leaves": [
        ([steps.prepare_leaves], [*NETWORK_OPTIMIZERS[:2], "metagrad_soap", "metagrad_muon"], [200])
    ],
    "training": [([steps.prepare_training], NETWORK_OPTIMIZERS, [10**5, 10**6])],
    "bandwidth": [
        ([steps.prepare_network, steps.prepare_bare_pass], ["coordinate", "rank=0"], [10**6])
    ],
    "scaling": [
        ([steps.prepare_jitted], ["metagrad", "rank=0", "sketch"], [10**3, 10**4, 10**5, 10**6])
    ],
}
ACCELERATOR_SECTIONS = ["networks", "leaves", "training", "scaling"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument(
        "--accelerator",
        action="store_true",
        help=f"run on the GPU or TPU; by default the sections {', '.join(ACCELERATOR_SECTIONS)}",
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    if not options.accelerator:
        os.environ["JAX_PLATFORMS"] = "cpu"
    sections = options.sections or (ACCELERATOR_SECTIONS if options.accelerator else SECTIONS)
    # This process never starts a back end, so each worker has exclusive use of the device.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        device_kind = pool.apply(get_device_kind)
        if options.accelerator and device_kind == "cpu":
            parser.error("JAX finds no accelerator. Install its GPU or TPU build.")
        print(f"JAX {jax.__version__} on {device_kind}. Times are for one row, step or call.")
        print(f"{'interface':14}{'optimizer':20}{'size':>14}{'µs':>12}{'first s':>9}{'peak MB':>9}")
        for section in sections:
            cases = (case for axes in SECTIONS[section] for case in itertools.product(*axes))
            for workload, name, size in cases:
                microseconds, seconds, megabytes = pool.apply(measure_case, (workload, name, size))
                interface = workload.__name__.partition("_")[2]
                label = f"{interface:14}{name:20}{size:>14}"
                print(f"{label}{microseconds:12.1f}{seconds:9.2f}{megabytes:9.0f}", flush=True)


if __name__ == "__main__":
    main()

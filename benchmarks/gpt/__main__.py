"""Train a GPT with this package's optimizers, beside swept AdamW, swept Muon and Prodigy.

The report is printed and saved, with its figure, in the output directory. Each finished run is
appended to runs.jsonl there, and is reused on the same device, corpus and library versions.
"""

import argparse
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.gpt import report
from benchmarks.gpt.bare_step import measure_bare_steps
from benchmarks.gpt.config import INITIALIZATIONS, SIZES, Config
from benchmarks.gpt.corpus import Corpus, load_corpus
from benchmarks.gpt.methods import METHODS
from benchmarks.gpt.sweep import find_best_run
from benchmarks.gpt.training import Run

LONG_RUN_FACTOR = 10
DEFAULT_METHODS = {
    "comparison": list(METHODS),
    "scaling": ["muon", "metagrad_muon"],
    "bare-step": ["adamw", "muon", "metagrad_adamw", "metagrad_muon"],
}


def add_fixed_value_option(parser: argparse.ArgumentParser, flag: str, name: str) -> None:
    """Add an option that fixes the hyperparameter `name` of some methods, as METHOD=VALUE."""
    method_names = [key for key, method in METHODS.items() if name in method.swept]

    def parse_assignment(text: str) -> tuple[str, str, float]:
        method_name, _, value = text.partition("=")
        try:
            if method_name in method_names and 0 <= float(value) < math.inf:
                return method_name, name, float(value)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"expected METHOD=VALUE with METHOD in {method_names} and VALUE >= 0, got {text!r}"
        )

    parser.add_argument(
        flag,
        dest="fixed_values",
        action="extend",
        nargs="+",
        default=[],
        type=parse_assignment,
        metavar="METHOD=VALUE",
        help=f"skip the sweep of {name} for {' or '.join(method_names)}",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpt", description=__doc__)
    add_option = parser.add_argument
    add_option("--size", choices=SIZES, default="cpu")
    add_option("--width", type=int)
    add_option("--depth", type=int)
    add_option("--steps", type=int, dest="step_count")
    add_option("--batch-size", type=int)
    add_option("--seed", type=int, help="of the initial parameters and the order of the data")
    add_option("--init", choices=INITIALIZATIONS, dest="initialization")
    add_option("--attention", choices=["cudnn", "xla"], help="default: cudnn on a GPU")
    add_option("--methods", nargs="+", choices=METHODS)
    add_fixed_value_option(parser, "--rates", "rate")
    add_fixed_value_option(parser, "--weight-decays", "weight_decay")
    add_option("--output-directory", type=Path, default=Path(".benchmark-cache/gpt"))
    modes = parser.add_mutually_exclusive_group()
    for mode, description in {
        "scaling": "compare final losses at half, once and twice the width with each "
        f"initialisation, and at half the width in {LONG_RUN_FACTOR} times the steps",
        "bare-step": "time the optimizer step alone",
    }.items():
        modes.add_argument(
            f"--{mode}", dest="mode", action="store_const", const=mode, help=description
        )
    parser.set_defaults(mode="comparison")
    return parser


def build_config(options: argparse.Namespace) -> Config:
    """Return the chosen size, adapted to the device, with the command line's overrides."""
    backend = jax.default_backend()
    settings: dict[str, Any] = {
        "compute_dtype": "float32" if backend == "cpu" else "bfloat16",
        "attention": "cudnn" if backend == "gpu" else "xla",
    }
    for field in dataclasses.fields(Config):
        if (value := getattr(options, field.name, None)) is not None:
            settings[field.name] = value
    if settings["attention"] == "cudnn" and backend != "gpu":
        raise ValueError(f"--attention cudnn requires a GPU, got the backend {backend!r}.")
    return dataclasses.replace(SIZES[options.size], **settings)


def build_scaling_configs(config: Config) -> list[Config]:
    """Return three widths with each initialisation, and one long run at the smallest width."""
    widths = config.width // 2, config.width, 2 * config.width
    return [
        *(
            dataclasses.replace(config, width=width, initialization=initialization)
            for width in widths
            for initialization in INITIALIZATIONS
        ),
        dataclasses.replace(
            config, width=widths[0], step_count=LONG_RUN_FACTOR * config.step_count
        ),
    ]


def run_methods(config: Config, corpus: Corpus, options: argparse.Namespace) -> dict[str, Run]:
    """Return the best run of each method in `options`."""
    print(
        f"Width {config.width}, initialisation {config.initialization}, {config.step_count} steps",
        file=sys.stderr,
    )
    runs, cache_path = {}, options.output_directory / "runs.jsonl"
    for name in options.methods:
        fixed = {key: value for method, key, value in options.fixed_values if method == name}
        runs[name] = find_best_run(config, corpus, name, fixed, cache_path)
    return runs


def main(arguments: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(arguments)
    options.methods = options.methods or DEFAULT_METHODS[options.mode]
    try:
        config = build_config(options)
        configs = build_scaling_configs(config) if options.mode == "scaling" else [config]
    except ValueError as error:
        parser.error(str(error))
    options.output_directory.mkdir(parents=True, exist_ok=True)
    report_path = options.output_directory / f"{options.size}-{options.mode}.md"

    sections = [report.describe_setup(config)]
    if options.mode == "bare-step":
        sections.append(report.format_bare_steps(measure_bare_steps(config, options.methods)))
    else:
        corpus = load_corpus()
        sections.append(report.describe_training(config, corpus))
        results = {variant: run_methods(variant, corpus, options) for variant in configs}
        if options.mode == "scaling":
            sections.append(report.format_scaling(results))
        else:
            sections.append(report.format_comparison(results[config]))
            report.plot_losses(results[config], report_path.with_suffix(".png"))
    text = "\n\n".join(sections)
    report_path.write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()

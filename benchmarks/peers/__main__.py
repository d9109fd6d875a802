"""Recompute a table of the peers' results, and compare it with the recorded one if that exists."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from benchmarks.peers.tables import TABLES
from benchmarks.tasks import DATA_DIRECTORY


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("datasets", nargs="*", help="by default, every file in its subdirectory")
    parser.add_argument("--no-vw", action="store_true", help="leave Vowpal Wabbit's columns empty")
    parser.add_argument("--output", type=Path, help="a CSV file to create; it must not exist")
    args = parser.parse_args(argv)

    table = TABLES[args.table]
    available, directory = table.list_datasets(), DATA_DIRECTORY / table.subdirectory
    if not available:
        parser.error(f"{directory} has no data files. Set METAGRAD_DATA_DIR; see docs/data.md.")
    if unknown := sorted(set(args.datasets) - set(available)):
        parser.error(f"datasets must be among {available}, got {unknown}.")
    if args.output and (args.output.exists() or not args.output.parent.is_dir()):
        parser.error(f"--output must be a new file in an existing directory, got {args.output}.")

    computed = table.compute_frame(args.datasets or available, not args.no_vw)
    print(computed.dropna(axis=1, how="all").to_string(float_format="{:.6g}".format))
    recorded_path = DATA_DIRECTORY / f"{args.table}.csv"
    if recorded_path.exists():
        recorded = pd.read_csv(recorded_path, index_col=computed.index.names)
        ratios = (computed / recorded.reindex_like(computed)).dropna(axis=1, how="all")
        print(f"\nOver the values in {recorded_path}")
        print(ratios.to_string(float_format="{:.4f}".format))
    if args.output:
        computed.to_csv(args.output)


if __name__ == "__main__":
    main()

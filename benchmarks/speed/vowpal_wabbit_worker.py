"""Time Vowpal Wabbit and print the measurement as JSON: `python SCRIPT ROW_COUNT VW_OPTION ...`.

The timer runs in this process, so the interpreter's start-up and imports are not measured.
"""

import json
import sys

import vowpalwabbit
from timing import time_workload  # The script's directory is on sys.path, and the package is not.


def main() -> None:
    row_count, *options = sys.argv[1:]

    def run_pass() -> None:
        vowpalwabbit.Workspace(arg_list=["--quiet", *options]).finish()

    print(json.dumps(time_workload(lambda: (run_pass, int(row_count)))))


if __name__ == "__main__":
    main()

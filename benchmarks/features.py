"""Times every feature beside its peer, through the command line and Python. Prints one table.

    python benchmarks/features.py --out results.json                 every case
    python benchmarks/features.py embed chat-small --out results.json   the cases that begin so
    python benchmarks/features.py --table --out results.json         only the table

It needs the `peers` extra and Linux. Data and models are downloaded if they are missing, and
converted once. --tiny rehearses it on tiny random models, offline.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from comparison import cases, results, running, table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    every = ", ".join(case.name for case in cases.every_case())
    parser.add_argument("names", nargs="*", metavar="NAME", help=every)
    parser.add_argument("--out", type=Path, default=Path("features.json"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--table", action="store_true", help="print the results, and run nothing")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    try:
        chosen = [] if options.table else cases.select(options.names, options.tiny)
    except LookupError as error:
        parser.error(f"No case begins with {error}. Choose from {every}.")
    known = results.read(options.out)
    if options.table and not known:
        parser.error(f"{options.out} holds no results.")
    if chosen and any(result["tiny"] != options.tiny for result in known.values()):
        parser.error(f"{options.out} would mix a rehearsal with real results. Use another --out.")

    with tempfile.TemporaryDirectory() as folder:
        for case in running.set_up(chosen, Path(folder)):
            start = time.perf_counter()
            result = running.measure(case, options.rounds)
            result["case_seconds"] = round(time.perf_counter() - start)
            known = results.store(options.out, case.name, result)
            outcome = result.get("error", "done")
            print(f"{case.name}, {result['case_seconds']} s: {outcome}", file=sys.stderr)
    print(table.render(known))
    sys.exit(any("error" in known[case.name] for case in chosen))


if __name__ == "__main__":
    main()

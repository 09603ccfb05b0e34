"""Training jobs with seeded combinations of set-ups, each run with checking off and on.

    python -m benchmarks.combinations --count 300 --journal rows.jsonl
    python -m benchmarks.combinations --count 300 --journal faults.jsonl --faults
    python -m benchmarks.combinations --only 17 --set draw=none "compiled=each block"

Checking must not change the job: its bits, its effects, the tensors that it keeps alive or its exit
status. A right job must end `verified`, and one with a fault planted in a pass `failed`. The status
is 1 if any did not. `choices.py` has the set-ups. To shrink a combination, take them away with
--set, and read the log and the report that its last run left in --folder.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.combinations import choices, trials
from benchmarks.combinations.running import TORCH, Runner


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    devices = list(choices.CHOICES["device"])
    parser.add_argument("--count", type=int, default=20, help="of jobs that count; 0 only prints")
    parser.add_argument("--start", type=int, default=0, help="the first combination's number")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="runs these again")
    parser.add_argument("--set", nargs="+", default=[], metavar="CHOICE=VALUE")
    parser.add_argument("--devices", nargs="+", choices=devices, default=devices)
    parser.add_argument("--faults", action="store_true", help="plants a fault in each job")
    parser.add_argument("--quick", action="store_true", help="with --faults: only the catch rate")
    parser.add_argument("--journal", type=Path, help="keeps the results; a later run resumes it")
    parser.add_argument("--again", action="store_true", help="repeats the journal's bad results")
    parser.add_argument("--folder", default=Path(tempfile.gettempdir(), "acccheck_combinations"))
    arguments = parser.parse_args()
    arguments.set = dict(text.partition("=")[::2] for text in arguments.set)
    try:
        choices.combination(0, **arguments.set)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def read(journal, kind):
    """The latest row of each number. Rows of another kind of run stay in the file, unused."""
    lines = journal.read_text().splitlines() if journal and journal.exists() else []
    return {row["number"]: row for row in map(json.loads, lines) if row["kind"] == kind}


def commit():
    command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def show(row):
    described = choices.describe(row["combination"])
    print(f"{row['number']}: {row['outcome']}, {row['seconds']:.1f} s: {described}")
    for name, text in row["trouble"].items():
        print(f"    {name}: {text}".replace("\n", "\n        "))
    sys.stdout.flush()


def summarize(rows):
    counted = [row for row in rows if "conclusion" in row]
    print(f"\ntorch {TORCH}, commits {dict(Counter(row['commit'] for row in rows))}")
    for outcome, count in Counter(row["outcome"] for row in rows).most_common():
        print(f"{count:5} {outcome}")
    print(f"{len(counted)} jobs:", dict(Counter(r["combination"]["device"] for r in counted)))
    print(sum(row["uncompared"] > 0 for row in counted), "had a forward that was not compared")
    for name in sorted({name for row in counted for name in row["trouble"]}):
        print(f"{name}:", *(row["number"] for row in counted if name in row["trouble"]))
    print(f"{sum(row['seconds'] for row in rows):.0f} s of CPU time in the jobs")


def main():
    arguments = parse()
    kind = {"torch": TORCH, "faults": arguments.faults, "set": arguments.set}
    rows, version, tried, counted = read(arguments.journal, kind), commit(), 0, 0
    trial = trials.right
    if arguments.faults:
        trial = trials.with_fault_quickly if arguments.quick else trials.with_fault
    with Runner(arguments.folder) as runner:
        for number in arguments.only or itertools.count(arguments.start):
            if counted >= arguments.count and not arguments.only:
                break
            combination = choices.combination(number, **arguments.set)
            if combination["device"] not in arguments.devices:
                continue
            is_known = number in rows and rows[number]["combination"] == combination
            if arguments.only or not is_known or (arguments.again and is_bad(rows[number])):
                before = runner.seconds
                row = {"kind": kind, "number": number, "commit": version}
                row |= {"combination": combination, **trial(runner, combination, number)}
                rows[number] = row | {"seconds": runner.seconds - before}
                show(rows[number])
                if arguments.journal:
                    with arguments.journal.open("a") as file:
                        print(json.dumps(rows[number]), file=file)
            counted += "conclusion" in rows[number]
            if (tried := tried + 1) > 10 + 5 * counted:
                sys.exit("Hardly any job counts. See why above, and the log in --folder.")
    summarize(list(rows.values()))
    return any(map(is_bad, rows.values()))


def is_bad(row):
    return "conclusion" in row and bool(row["trouble"])


if __name__ == "__main__":
    sys.exit(main())

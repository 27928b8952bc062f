"""What redaction costs when one call returns 20,000 rows, against rows that hold nothing like it.

python -m benchmarks.redaction
"""

import re
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from time import process_time
from uuid import uuid4

from sandbox import Sandbox, Secret

ROWS = 20_000
KEY = "9f86d081884c7d659a2feaa0c55ad015"


def rows(site, contact):
    return [
        {"id": n, "name": f"Customer {n}", "site": site % n, "contact": contact % n, "owed": n / 4}
        for n in range(ROWS)
    ]


PLAIN = rows("the shop's page for customer %d", "ask for person %d at the desk")
LINKED = rows("https://shop.example/people/%d", "person%d@customers.example")
JOBS = {
    "plain rows": (PLAIN, []),
    "URLs and emails": (LINKED, []),
    "a field's name as a rule": (LINKED, ["api_key"]),
    "a Secret": (LINKED, [Secret("key", KEY)]),
    "a pattern": (LINKED, [re.compile(r"ACCT-\d{8}")]),
    "a rule that one row meets": ([*LINKED[1:], {"account": KEY}], ["account"]),
    "a password in one row": ([*LINKED[1:], {"password": KEY}], []),
    "a `key` that is data in every row": (
        [row | {"key": f"PROJ-{row['id']}"} for row in LINKED],
        [],
    ),
    "a `key` that is a file's path in every row": (
        [row | {"key": f"reports/2026/customer-{row['id']}.pdf"} for row in LINKED],
        [],
    ),
    "a `key` that is a UUID in every row": ([r | {"key": str(uuid4())} for r in LINKED], []),
    "a secret in every row": (LINKED, ["contact"]),
    "a random password in every row": ([r | {"password": token_hex(8)} for r in LINKED], []),
}


def record(result, redact):
    cursor = iter([result])
    with TemporaryDirectory() as folder:
        started = process_time()
        with Sandbox(Path(folder, "rows.jsonl"), mode="record", redact=redact) as box:
            # Through an iterator, as a database gives them: rows in a closure would be digested.
            box.wrap({"rows": lambda: next(cursor)}, writes=[])["rows"]()
        return process_time() - started


def main():
    best = {name: min(record(*job) for _ in range(3)) for name, job in JOBS.items()}
    print(f"| recording {ROWS:,} rows | CPU | against plain rows |\n|---|---|---|")
    for name, seconds in best.items():
        print(f"| {name} | {seconds * 1000:.0f} ms | {seconds / best['plain rows']:.1f} |")


if __name__ == "__main__":
    main()

"""The small project that `keylane init` writes."""

import os
from pathlib import Path

from keylane.errors import UsageError

AGENT = "orders"
EVENT = '{"order": {"id": "A-1", "items": [{"price": 4, "quantity": 3}]}}'

FILES = {
    "agents/orders.yaml": """\
name: orders
description: Writes an invoice for each order.
type: tool
tool_name: invoices.write
max_concurrent_runs: 8
concurrency:
  key: order.id        # one run at a time for each order
  on_conflict: queue   # or drop, or coalesce
health:
  deliverable: invoices.is_written
""",
    "connectors/orders.yaml": """\
type: kafka
mode: inbound
config:
  topic: orders
agents: [orders]
""",
    "tools/invoices.py": '''\
import json
from pathlib import Path
from urllib.parse import quote

from keylane import PermanentError, tool

FOLDER = Path(__file__).parent.parent / "invoices"


@tool(idempotent=True)  # a second call writes the same file, so one that was cut off may run again
def write(payload: dict) -> dict:
    """Write the order's invoice."""
    try:
        order = payload["order"]
        name = quote(str(order["id"]), safe="")
        total = sum(float(item["price"]) * int(item["quantity"]) for item in order["items"])
    except (KeyError, TypeError, ValueError):
        raise PermanentError("expected an order with an id and items") from None
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps({"total": total}))
    return {"file": f"{name}.json", "total": total}
''',
    "checks/invoices.py": '''\
import json

from tools.invoices import FOLDER


def is_written(output: dict, context: dict) -> bool:
    """Look at the invoice itself: the run's own "done" is no evidence."""
    invoice = FOLDER / output["file"]
    return invoice.is_file() and json.loads(invoice.read_text())["total"] == output["total"]
''',
}
_IGNORED = ".keylane/\n__pycache__/\n/invoices/\n"


def write_starter(directory: Path) -> list[str]:
    """Returns the files that it wrote. Writes none if any is in the way."""
    if taken := [name for name in FILES if os.path.lexists(directory / name)]:
        raise UsageError(
            f"{directory / taken[0]} exists, so nothing was written. Name a new folder."
        )
    files = dict(FILES)
    if not os.path.lexists(directory / ".gitignore"):  # a fresh repository often has one
        files[".gitignore"] = _IGNORED
    try:
        for name in files:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or directory}: {error.strerror}.") from None
    return list(files)

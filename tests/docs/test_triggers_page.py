"""The examples of docs/triggers.md run as they are written."""

import re
from pathlib import Path

from support.system import write_files

from keylane.testing import Sandbox

PAGE = (Path(__file__).parents[2] / "docs/triggers.md").read_text()
AGENT = "name: {}\ndescription: d\ntype: tool\ntool_name: {}"
BILL = "import keylane\n@keylane.tool(read_only=True)\ndef bill(payload):\n    return {'amount': 2}"


def test_the_examples_run(tmp_path, monkeypatch):
    [agent], (tool, test) = (
        re.findall(f"```{it}\n(.*?)```", PAGE, re.S) for it in ("yaml", "python")
    )
    files = {"agents/support.yaml": agent, "tools/invoices.py": tool, "tools/bills.py": BILL}
    for name, function in (("total", "invoices.total"), ("billing", "bills.bill")):
        files[f"agents/{name}.yaml"] = AGENT.format(name, function)
    write_files(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    exec(test, names := {})
    names["test_each_invoice_is_asked_for_once"]()
    sandbox = Sandbox(".")
    assert not sandbox.project.warnings
    assert sandbox.run("total", {"invoices": ["A-1", "A-1"]}).output == 4

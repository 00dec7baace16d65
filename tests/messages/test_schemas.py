import jsonschema
import pytest
from support.receipts import SCHEMAS, case_receipts, receipt, validate
from support.waiting import wait_until

from keylane.messages.schemas import schema_files


def test_the_files_are_current():
    files = {path.name: path.read_text() for path in SCHEMAS.glob("*.json")}
    assert files == schema_files(), "Run: python -m keylane.messages.schemas"


def test_the_example_receipts_are_valid():
    for record in case_receipts()[::4]:
        validate("receipts", record)


@pytest.mark.parametrize("bad", [receipt("heartbeat", v=2), receipt("effect"), receipt("pulse")])
def test_bad_receipts_are_not(bad):
    with pytest.raises(jsonschema.ValidationError):
        validate("receipts", bad)


def test_the_records_of_a_real_run_are_valid(system):
    system.write(
        {
            "agents/ship.yaml": """
                name: ship
                description: Ships.
                type: tool
                tool_name: shop.ship
                health: {deliverable: shop.shipped}
            """,
            "tools/shop.py": """
                from keylane import progress

                def ship(payload: dict) -> dict:
                    progress("packed", 1)
                    return {"shipped": True}
            """,
            "checks/shop.py": "def shipped(output, context): return output['shipped']",
        }
    )
    system.start()
    assert system.cli("send", "ship", "{}").returncode == 0
    [result] = system.results(1)
    validate("results", result)
    wait_until(lambda: "healthy_complete" in [v["verdict"] for v in system.verdicts().values()])
    kinds = {"status", "effect", "progress", "deliverable"}
    wait_until(lambda: kinds <= {record["kind"] for record in system.read("health")})
    for topic, name in [("health", "receipts"), ("verdicts", "verdicts")]:
        for record in system.read(topic):
            validate(name, record)

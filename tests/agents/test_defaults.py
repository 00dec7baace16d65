"""An approval shows the defaults that the tool will use, and covers no others."""

from textwrap import dedent

import pytest

from keylane.testing import Sandbox

TOOLS = """
    import dataclasses, decimal, functools, os, uuid
    from pydantic import BaseModel, Field, SecretStr

    class Line(BaseModel):
        sku: str
        count: int = 1

    @dataclasses.dataclass
    class Address:
        town: str
        country: str = "DE"

    class Client:
        def __repr__(self):
            return "Client(hunter2)"

    def pay(order: str, cents: int = 5, fee=decimal.Decimal("0.30"), context=None):
        return cents

    def ship(lines: list[Line], to: Address, express: bool = Field(False),
             label: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        return "shipped"

    def sign(pin: SecretStr = SecretStr("hunter2"), code: SecretStr = "hunter2",
             password="hunter2", account=os.environ["BANK_SECRET"], client=Client()):
        return "signed"

    def move(cents: int = 7, vault: str = "main"):
        return vault

    move_quietly = functools.partial(move, vault="hunter2")
"""


def project(folder, tools=TOOLS):
    files = {
        "tools/bank.py": tools,
        "workflows/bank.py": """
            from tools import bank

            async def flow(run, payload):
                return await run.call(getattr(bank, payload["tool"]), **payload["given"])
        """,
        "agents/flow.yaml": """
            name: flow
            description: A test.
            type: workflow
            workflow: bank.flow
            on_deploy: replay
            approval: {tools: [bank.pay, bank.ship, bank.sign, bank.move]}
        """,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
    return folder


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("BANK_SECRET", "hunter2-of-the-bank")
    with Sandbox(project(tmp_path / "first")) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("tool", "given", "defaults"),
    [
        ("pay", {"order": "a"}, {"cents": 5, "fee": "0.30"}),
        ("pay", {"order": "a", "cents": 1, "fee": 0}, {}),
        ("move_quietly", {}, {"cents": 7}),
        (
            "ship",
            {"lines": [{"sku": "a", "count": 2}, {"sku": "b"}], "to": {"town": "Ulm"}},
            {"lines": [{}, {"count": 1}], "to": {"country": "DE"}}
            | {"express": False, "label": "<made at the call>"},
        ),
        (
            "sign",
            {},
            dict.fromkeys(["pin", "code", "password"], "**********")
            | {"account": "[BANK_SECRET]", "client": "<Client>"},
        ),
    ],
)
def test_an_approval_shows_the_defaults_and_no_secret(sandbox, tool, given, defaults):
    run = sandbox.run("flow", {"tool": tool, "given": given})

    [approval] = run.approvals
    assert (approval["arguments"], approval["defaults"]) == (given, defaults)
    assert run.approve().status == "completed"


def test_a_default_that_a_deploy_changes_is_approved_anew(sandbox, tmp_path):
    shown = sandbox.run("flow", {"tool": "pay", "given": {"order": "a"}})
    given = sandbox.run("flow", {"tool": "pay", "given": {"order": "b", "cents": 1}})

    sandbox.deploy(project(tmp_path / "second", TOOLS.replace("int = 5", "int = 99_000")))

    assert given.approve().output == 1
    [again] = shown.approve().approvals
    assert again["defaults"]["cents"] == 99_000
    assert "A deploy changed the defaults" in again["message"]
    assert shown.approve().output == 99_000
    assert [step["kind"] for step in shown.steps] == ["approval", "approval", "tool"]

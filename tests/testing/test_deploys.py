"""Changing a workflow under its waiting runs."""

import msgspec
import pytest

from keylane.engine.deploys import FITS
from keylane.journal import entries as e
from keylane.journal.changes import as_text
from keylane.journal.values import request_digest

CODE = """
import dataclasses, decimal, pydantic

class Order(pydantic.BaseModel):
    id: str
    currency: str = "USD"
    # order

@dataclasses.dataclass
class Quote:
    price: decimal.Decimal
    # quote

def quote(order: Order) -> Quote:
    return Quote(decimal.Decimal(2))

def echo(value):
    return value

def helper():
    return 1

async def flow(run, payload):
    # start
    found = await run.call(quote, Order(id="a"))
    await run.call(echo, found)
    await run.sleep(86400)
    # end
    return repr(found) * helper()
"""
REPLAY = "on_deploy: replay"


@pytest.fixture
def changed(sandbox, project):
    def run(*edits, fields=""):
        box, code = sandbox(CODE), CODE
        run = box.run("flow", skip_sleeps=False)
        for old, new in edits:
            code = code.replace(old, new)
        box.deploy(project(code, fields))
        return run

    return run


def test_the_reason_names_what_changed_and_says_that_the_steps_fit(changed):
    run = changed(("return 1", "return 2"), ("# end", "await run.call(echo, 1)")).wait()
    assert run.quarantine == [
        "workflow code changed",
        "workflows.main.flow changed",
        "workflows.main.helper changed",
        FITS,
    ]
    assert run.migrate().status == "completed"


@pytest.mark.parametrize("fields", ["", REPLAY])
@pytest.mark.parametrize(
    ("edit", "misfit"),
    [
        (("# start", "await run.call(echo, 1)"), "step 0 was tool workflows.main.quote, but"),
        (('"USD"', '"EUR"'), "with other arguments"),
        (("# quote", "id: object = dataclasses.field(default_factory=uuid.uuid4)"), "'id' varies"),
        (("# quote", "tax: int"), "Quote cannot be rebuilt: it has no value for its field 'tax'"),
    ],
)
def test_steps_that_do_not_fit_are_named(changed, fields, edit, misfit):
    reasons = changed(edit, fields=fields).wait().quarantine
    assert misfit in reasons[-1] and FITS not in reasons


def test_under_replay_new_steps_and_optional_fields_pass(changed):
    run = changed(
        ("# order", "notes: list[str] = []"),
        ("# quote", "tax: int = 0"),
        ("# end", "await run.call(quote, Order(id='b')); await run.call(helper)"),
        fields=REPLAY,
    )
    assert run.wait().output == "Quote(price=Decimal('2'), tax=0)"


def test_a_new_field_takes_its_default_as_pydantic_makes_it(changed):
    run = changed(
        ("@dataclasses.dataclass", "@pydantic.dataclasses.dataclass"),
        ("# quote", "fee: decimal.Decimal = pydantic.Field('1.5', validate_default=True)"),
        fields=REPLAY,
    )
    assert run.wait().output == "Quote(price=Decimal('2'), fee=Decimal('1.5'))"


def test_under_replay_the_other_checks_stay(changed):
    run = changed(("return 1", "return 2"), fields=f"{REPLAY}\ntools: [web_browser_read]")
    assert "tool list changed" in run.wait().quarantine


def test_an_approval_is_not_taken_for_another_unless_an_operator_says_so(sandbox, project):
    code = "async def flow(run, payload):\n    await run.approval('Is the address right?')"
    box = sandbox(code)
    run = box.run("flow")
    box.deploy(project(code.replace("Is the address right?", "Pay 5000?"), REPLAY))
    assert "step 0 was an approval with another message or owner" in run.approve().quarantine[-1]
    assert run.migrate().status == "completed"


def test_a_waiting_run_is_migrated_and_keeps_its_timer(changed):
    run = changed(("return 1", "return 2"))
    due = run.due
    assert (run.migrate().status, run.due) == ("waiting", due)
    assert run.wait().output == "Quote(price=Decimal('2'))" * 2


def test_a_result_whose_class_was_renamed_follows_the_annotation(changed):
    run = changed(("Quote", "Offer"))
    # The first step takes the new class. The second was given, and returned, the old one.
    assert "step 1 was tool workflows.main.echo" in run.wait().quarantine[-1]


def as_released(run):
    """Its journal as 0.1.0 wrote it: JSON alone, and digests of that."""
    record, bodies = run.record, run._memory.journals[run.id]
    rows = e.decode_journal(bodies)
    for place, row in enumerate(rows[1:], 1):
        plain = msgspec.json.decode(as_text(row))
        for entry in plain["entries"]:
            for value in (entry.get("result"), entry.get("request")):
                (value or {}).pop("exact", None)
            if entry["type"] == "asked" and entry["kind"] == "tool":
                entry["digest"] = request_digest(record.steps[entry["step"]].request.json)
                entry.pop("defaults", None)
        bodies[place] = as_text(plain)


def test_a_released_run_resumes_with_json_and_takes_the_types_when_it_is_migrated(changed):
    unchanged = changed()
    as_released(unchanged)
    assert unchanged.wait().output == "{'price': '2'}"
    migrated = changed(("repr(found)", "repr(found.price)"))
    as_released(migrated)
    assert migrated.migrate().wait().output == "Decimal('2')"

"""Values that cross a step, and the callables that steps are made of."""

import json
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from support.system import write_files

from keylane import Happened
from keylane.testing import Sandbox

TYPES = """
import dataclasses, enum, functools, typing
from decimal import Decimal
import pydantic
from pydantic import BaseModel, ConfigDict, Field, SecretStr
from pydantic.alias_generators import to_camel

class Payout(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")
    amount: int
    currency_code: str = "USD"
    dry_run: bool = False

@dataclasses.dataclass
class Quote:
    price: Decimal
    due: datetime.date

def echo(value):
    return value
"""


@pytest.fixture
def box(sandbox):
    return lambda code, *rest, **more: sandbox(TYPES + dedent(code), *rest, **more)


def test_a_model_with_aliases_crosses_as_it_is(box):
    code = """
        def pay(payout: Payout) -> str:
            return f"{'simulated' if payout.dry_run else 'PAID'} {payout.currency_code}"

        async def flow(run, payload: Payout):
            assert await run.call(echo, payload) == payload
            await run.sleep(1)
            return [await run.call(pay, payload), await run.call(pay, payload.model_dump())]
    """
    run = box(code).run("flow", {"amount": 900, "currencyCode": "JPY", "dryRun": True})
    assert run.output == ["simulated JPY"] * 2


def test_each_argument_is_converted_by_itself_and_one_that_fits_is_left_alone(box):
    code = """
        class Line(typing.TypedDict):
            price: Decimal

        def bill(price: Decimal, note: str, rate: float, line: Line, ids: typing.Iterable[int],
                 limit: int = Field(5, gt=0)):
            return repr((price, note, rate, line, ids, limit))

        async def flow(run, payload):
            return await run.call(bill, "25", None, 3, {"price": "1", "more": 2}, [1])
    """
    expected = "(Decimal('25'), None, 3, {'price': Decimal('1'), 'more': 2}, [1], 5)"
    assert box(code).run("flow").output == expected


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ('{"amount": "many"}', "payout does not fit its annotation (amount: Input should be"),
        ("[1, {'a': object()}]", "at ['payout'][1]['a'], a value of type object cannot be rebuilt"),
        ("(n for n in [1])", "generator cannot be rebuilt from a record. Make a list of it"),
    ],
)
def test_an_argument_that_cannot_cross_is_refused_before_the_call(box, seen, argument, cause):
    code = f"""
        def pay(payout: Payout):
            seen.append(payout)

        async def flow(run, payload):
            await run.call(pay, {argument})
    """
    run = box(code).run("flow")
    assert cause in run.error
    assert not seen() and not run.effects


@pytest.mark.parametrize(
    ("annotation", "argument"),
    [
        ("typing.Annotated[int, pydantic.AfterValidator(lambda n: n * 100)]", "500"),
        ("float", "Decimal('12345678901234567.89')"),
        ("list[float]", "[Decimal('0.1')]"),
        ("datetime.datetime", "datetime.date(2026, 3, 1)"),
        ("list[Decimal]", "(Decimal(1), Decimal('NaN'))"),
        ("Page", "Page[typing.Literal['a']](items=['a'])"),
        ("Page", "Page[typing.Optional[Quote]](items=[None])"),
        ("Page", "Page[pydantic.PositiveInt](items=[1])"),
        ("object", "pydantic.NameEmail('Ana', 'ana@example.org')"),
    ],
)
def test_only_json_is_converted(box, annotation, argument):
    code = f"""
        T = typing.TypeVar("T")

        class Page(BaseModel, typing.Generic[T]):
            items: list[T]

        VALUE = {argument}

        def take(value: {annotation}):
            return value

        async def flow(run, payload):
            back = await run.call(take, VALUE)
            return (type(back), repr(back)) == (type(VALUE), repr(VALUE))
    """
    run = box(code).run("flow")
    assert run.output is True, run.error


def test_a_constraint_holds_for_a_typed_value_and_all_state_crosses(box, seen):
    code = """
        class Slotted(Quote):
            __slots__ = ("own",)

            @functools.cached_property
            def id(self):
                return uuid.uuid4()

        def make():
            made = Slotted(Decimal(1), None)
            made.own = made.id
            return made

        def pay(amount: typing.Annotated[Decimal, Field(gt=0)]):
            seen.append(amount)

        async def flow(run, payload):
            made = await run.call(make)
            assert made.own == made.id
            await run.call(pay, Decimal(-5))
    """
    assert (
        "amount does not fit its annotation (Input should be greater" in box(code).run("flow").error
    )
    assert not seen()


def test_a_traceback_has_the_text_that_ran_and_not_that_of_a_later_edit(box):
    sandbox = box("async def flow(run, payload):\n    return payload['address']")
    (sandbox.project.directory / "workflows/main.py").write_text("")
    assert "return payload['address']" in sandbox.run("flow").traceback


def test_reconcile_is_given_the_tools_defaults(box):
    code = """
        @tool(reconcile=lambda currency: Happened(currency))
        def pay(amount, currency="EUR"):
            raise OSError

        async def flow(run, payload):
            return await run.call(pay, 1)
    """
    assert box(code).run("flow").output == "EUR"


def test_a_secret_is_masked_in_a_payload_that_does_not_fit(box):
    code = """
        class Login(BaseModel):
            keys: list[SecretStr] | None = Field(alias="apiKeys")
            amount: int

        def handle(payload: Login): ...

        async def flow(run, payload: Login): ...
    """
    agent = "{name: plain, description: x, type: tool, tool_name: t.handle}"
    files = {"agents/plain.yaml": agent, "tools/t.py": "from workflows.main import handle"}
    sandbox = box(code, files=files)
    for name in ("flow", "plain"):
        run = sandbox.run(name, {"apiKeys": ["hunter2"], "amount": "many"})
        assert run.status == "failed" and run.show()["payload"]["apiKeys"] == ["**********"]


def test_a_result_that_another_process_could_not_rebuild_is_refused(box):
    code = """
        def make():
            @dataclasses.dataclass
            class Local:
                n: int
            return Local(1)

        async def flow(run, payload):
            await run.call(make)
    """
    run = box(code).run("flow")
    assert "Local cannot be rebuilt: it is not defined at the top level of workflows" in run.error
    assert run.effects[0]["state"] == "verified"


@pytest.mark.parametrize(
    ("annotation", "has_origin"),
    [("dict", True), ("Open", True), ("Declares", True), ("Strict", False), ("Fields", False)],
)
def test_a_payload_has_its_origin_only_if_its_type_has_room(box, annotation, has_origin):
    code = f"""
        class Open(BaseModel, extra="allow"):
            day: datetime.date

        class Declares(Open):
            origin: dict = Field(alias="_kafka")

        class Strict(BaseModel, extra="forbid", strict=True):
            day: datetime.date

        class Fields(typing.TypedDict):
            day: datetime.date

        def handle(payload: {annotation}):
            return "partition" in repr(payload)

        async def flow(run, payload: {annotation}):
            return handle(payload)
    """
    agent = "{name: plain, description: x, type: tool, tool_name: t.handle}"
    files = {"agents/plain.yaml": agent, "tools/t.py": "from workflows.main import handle"}
    sandbox = box(code, files=files)
    for name in ("flow", "plain"):
        assert sandbox.run(name, {"day": "2026-03-01"}).output is has_origin


def test_a_payload_is_refused_with_its_fault_and_keeps_its_defaults_on_a_replay(box):
    code = """
        class Order(BaseModel):
            total: Decimal
            id: uuid.UUID = Field(default_factory=uuid.uuid4)

        async def flow(run, payload: Order):
            first = await run.call(echo, payload.id)
            await run.sleep(1)
            return first == payload.id
    """
    sandbox = box(code)
    assert sandbox.run("flow", {"total": "1.5"}).output is True
    assert "total: Field required" in sandbox.run("flow", {}).error


def test_a_secret_crosses_whole_and_is_shown_nowhere(box):
    code = """
        class Login(BaseModel):
            password: SecretStr

        def token(login: Login, pin: SecretStr, context) -> SecretStr:
            logging.info("using %s", login.password.get_secret_value())
            context["pin"] = pin
            return SecretStr(login.password.get_secret_value() + pin.get_secret_value())

        def use(secret: SecretStr, context):
            assert context["pin"].get_secret_value() == "97531"
            raise PermanentError(f"{len(secret.get_secret_value())} {secret.get_secret_value()}")

        async def flow(run, payload: Login):
            secret = await run.call(token, payload, "97531")
            await run.sleep(1)
            await run.call(use, secret)
    """
    files = {"tools/t.py": "from workflows.main import token"}
    run = box(code, "approval: {tools: [t.token]}", files).run("flow", {"password": "hunter2"})
    asked = run.approvals
    assert run.approve().error.endswith("12 **********")
    shown = repr([asked, run.show(), run.logs, run.traceback, run.receipts])
    assert "hunter2" not in shown and "97531" not in shown


@pytest.mark.parametrize("padding", [0, 100_000])
def test_text_that_became_a_secret_is_masked_in_effects_and_waits(box, padding):
    code = """
        def sign_in(password: SecretStr, padding): ...

        def send(text):
            if text.startswith("again"):
                raise OSError
            return text

        async def flow(run, payload):
            await run.call(sign_in, payload["password"], "x" * payload["padding"])
            await run.call(send, f"first {payload['password']}")
            await run.call(send, f"again {payload['password']}")
    """
    files = {"tools/t.py": "from workflows.main import send"}
    sandbox = box(code, "approval: {tools: [t.send]}", files)
    run = sandbox.run("flow", {"password": "hunter2", "padding": padding})
    asked = [run.approvals, run.approve().approvals]
    assert run.approve().effects[1]["result"] == "first **********"
    assert [each["arguments"] for [each] in asked] == [
        {"text": "first **********"},
        {"text": "again **********"},
    ]
    assert "hunter2" not in repr([run.show(), run.retry().show()["effects"]])


def test_a_secret_that_an_operator_supplies_to_an_ended_run_is_masked(box):
    code = """
        class Card(BaseModel):
            token: SecretStr

        def register() -> Card:
            raise OSError

        async def flow(run, payload):
            await run.call(register)
    """
    run = box(code).run("flow").resolve(Happened({"token": "hunter2"}))
    assert run.effects[0]["result"] == {"token": "**********"}


def test_context_fields_hooks_and_verify_keep_types(box):
    code = """
        @tool(verify=lambda result, context: result.price == Decimal("1.50"))
        def quote(at: datetime.date, context) -> Quote:
            context["pair"] = (1, Decimal(2))
            return Quote(Decimal("1.50"), at)

        async def flow(run, payload):
            found = await run.call(quote, datetime.date(2026, 3, 1))
            await run.sleep(1)
            return repr((found, run.context["pair"]))
    """
    hooks = """
        import datetime
        def before(tool_name, params):
            return {"at": params["at"] + datetime.timedelta(1)}
        def after(tool_name, params, result):
            result.price *= 2
            return result
    """
    expected = "(Quote(price=Decimal('3.00'), due=datetime.date(2026, 3, 2)), (1, Decimal('2')))"
    assert box(code, files={"hooks/flow.py": hooks}).run("flow").output == expected


def test_an_operators_json_becomes_the_annotated_type_or_is_asked_for_again(box):
    code = """
        def price() -> Decimal:
            if not seen:
                seen.append(1)
                raise OSError("cut")

        async def flow(run, payload):
            return repr(await run.call(price) * 3)
    """
    run = box(code).run("flow").retry().resolve(Happened("many"))
    assert "give its result again" in run.show()["waits"][-1]["detail"]["error"]
    assert run.resolve(Happened("25")).output == "Decimal('75')"


def test_a_model_may_fill_a_strict_type_as_its_schema_says(project):
    tools = """
        import datetime, enum, pydantic
        class Room(enum.Enum):
            SMALL = "small"
        class Booking(pydantic.BaseModel, strict=True):
            room: Room
            day: datetime.date
            guests: int = 1
        def book(booking: Booking):
            return f"{booking.room.name} {booking.day:%A}"
    """

    def model(messages):
        booking = {"room": "small", "day": "2026-03-01", **json.loads(messages[0]["content"])}
        last = messages[-1]
        return last["content"] if last["role"] == "tool" else {"book": {"booking": booking}}

    agent = "{name: rooms, description: x, model: mock/m, tools: [rooms.book]}"
    files = {"agents/rooms.yaml": agent, "tools/rooms.py": tools}
    box = Sandbox(project("async def flow(run, payload): ...", files=files), model=model)
    assert box.run("rooms").output == "SMALL Sunday"
    assert "guests: Input should be a valid integer" in box.run("rooms", {"guests": "2"}).output


# Callables

BANK = """
    import functools
    from keylane import tool

    def logged(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper

    @tool(idempotent=True)
    def transfer(to: str, amount: int, client=None, context=None) -> str:
        return f"sent {amount} to {to}"

    to_savings = functools.partial(transfer, to="savings")
    noted = logged(transfer)

    quick = lambda amount: transfer("a", amount)

    def with_db(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function("db", *args, clock="now", **kwargs)
        return wrapper

    @with_db
    def pay(db, amount, fee=0, *, clock):
        return [db, amount, fee, clock]

    class Account:
        def withdraw(self, amount): ...

    account = Account()
    withdraw = account.withdraw

    class Retrying:
        def __init__(self, function):
            self.function = function
        def __call__(self, amount):
            return self.function("a", amount)
"""
GATED = """
    import functools, threading
    from tools.bank import *

    async def flow(run, payload):
        return await run.call({callable}, amount=payload["amount"])
"""


@pytest.mark.parametrize(
    "written",
    [
        "functools.partial(transfer, to='a')",
        "functools.partial(transfer, 'a', client=threading.Lock())",
        "functools.partial(functools.partial(noted), 'a')",
        "to_savings",
    ],
)
def test_a_partial_is_its_function_with_its_declaration_and_rules(sandbox, written):
    rule = "approval: {tools: [bank.transfer: param.amount > 100 and param.to != 'me']}"
    box = sandbox(GATED.format(callable=written), rule, {"tools/bank.py": BANK})
    small, large = (box.run("flow", {"amount": amount}) for amount in (5, 5000))
    assert small.output.startswith("sent 5 to") and small.effects[0]["declared"] == "idempotent"
    assert large.approvals[0]["arguments"]["amount"] == 5000
    assert large.approve().output.startswith("sent 5000")


@pytest.mark.parametrize(
    ("written", "rule"),
    [
        ("lambda amount: transfer('a', amount)", "transfer"),
        ("Retrying(transfer)", "transfer"),
        ("quick", "transfer"),
        ("functools.partial(Account.withdraw, account)", "withdraw"),
        ("functools.partial(transfer.__call__, 'a')", "transfer"),
        ("functools.partial(logged(transfer), 'a')", "transfer"),
        ("functools.partial(to_savings, client=None)", "to_savings"),
    ],
)
def test_nothing_gets_round_a_rule(sandbox, written, rule):
    fields = f"approval: {{tools: [bank.{rule}]}}"
    box = sandbox(GATED.format(callable=written), fields, {"tools/bank.py": BANK})
    run = box.run("flow", {"amount": 5000})
    assert len(run.approvals) == 1 and not run.effects
    assert ("lambda" in str(box.project.warnings)) == written.startswith("lambda")


@pytest.mark.parametrize(
    ("condition", "waits", "passes"),
    [
        ("> 100", "Decimal(101)", "Decimal(99)"),
        ("== 99.99", "Decimal('99.99')", "Decimal('99.990000000000000001')"),
        ("> 100", "float('nan')", "1.5"),
        ("== 'DE1'", "SecretStr('DE1')", "SecretStr('DE2')"),
    ],
)
def test_a_condition_reads_typed_values_as_meant(box, condition, waits, passes):
    code = f"""
        from tools.bank import pay

        async def flow(run, payload):
            return await run.call(pay, {waits} if payload["waits"] else {passes}, 1)
    """
    rule = f"approval:\n  tools:\n    - bank.pay: param.amount {condition}"
    sandbox = box(code, rule, {"tools/bank.py": BANK})
    assert sandbox.run("flow", {"waits": True}).approvals[0]["arguments"].keys() == {
        "amount",
        "fee",
    }
    assert sandbox.run("flow", {"waits": False}).output[::2] == ["db", 1]


@pytest.mark.parametrize("given", ["charging(name)(pay), None", "pay, Payer().of(name)"])
def test_a_retry_does_not_take_another_accounts_payment(box, seen, given):
    code = f"""
        class Payer(BaseModel):
            _name: str = ""

            def of(self, name):
                self._name = name
                return self

        def pay(payer):
            return "paid"

        def charging(account):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(*args):
                    return function(*args) + account
                return wrapper
            return decorate

        async def flow(run, payload):
            name = "new" if "retry_of" in run.context else "old"
            await run.call({given})
            assert name == "new"
    """
    assert "This is a new call" in box(code).run("flow").retry().approvals[0]["message"]


@pytest.mark.parametrize(
    "shop",
    ["SHOPS[region].publish", "Shop(region).publish", "lambda sku: Shop(region).publish(sku)"],
)
def test_a_retry_tells_objects_and_closures_apart(sandbox, seen, shop):
    code = f"""
        class Shop:
            def __init__(self, region):
                self.region = region

            def publish(self, sku):
                if self.region == "us" and "up" not in seen:
                    raise PermanentError("down")
                seen.append(self.region)
                return self.region

        SHOPS = {{"eu": Shop("eu"), "us": Shop("us")}}

        @tool(read_only=True)
        def missing(everywhere):
            return [region for region in SHOPS if everywhere or region not in seen]

        async def flow(run, payload):
            done = []
            for region in await run.call(missing, payload["all"]):
                done.append(await run.call({shop}, "B-2"))
            return done
    """
    for everywhere, output in ((False, ["us"]), (True, ["eu", "us"])):
        failed = sandbox(code).run("flow", {"all": everywhere})
        seen().append("up")
        assert failed.retry().output == output
        assert seen() == ["eu", "up", "us"]


def test_a_sequences_rules_hold_for_its_members(sandbox):
    chain = "{name: chain, description: x, type: sequential, agents: [flow], "
    chain += "approval: {tools: [bank.transfer], owner: ana}}"
    files = {"tools/bank.py": BANK, "agents/chain.yaml": chain}
    run = sandbox(GATED.format(callable="transfer, 'a'"), files=files).run("chain", {"amount": 5})
    assert run.approvals[0]["owner"] == "ana"
    assert run.approve().output == "sent 5 to a"


def test_arguments_arrive_as_a_plain_call_gives_them(sandbox):
    code = """
        import decimal

        def logged(function):
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        def injecting(function):
            def wrapper(*args):
                return function("db", *args)
            return wrapper

        @logged
        @tool(read_only=True)
        def greet(name, context):
            return name + str(len(context["operation_id"]))

        @injecting
        def find(db, key):
            return db + key

        def every(first, /, context, second=0, *rest: decimal.Decimal, last=0, **more: int):
            return repr((first, second, rest, last, more))

        async def flow(run, payload):
            return [
                await run.call(greet, "ann"),
                await run.call(find, "k"),
                await run.call(every, 1),
                await run.call(every, 1, 2, "3", "4", last=5, other="6"),
                await run.call(max, 1, 2),
            ]
    """
    run = sandbox(code).run("flow")
    assert run.output == [
        "ann32",
        "dbk",
        "(1, 0, (), 0, {})",
        "(1, 2, (Decimal('3'), Decimal('4')), 5, {'other': 6})",
        2,
    ]
    assert run.effects[0]["target"] == "workflows.main.find"


TYPED = """
from decimal import Decimal
from typing import Any, assert_type

from keylane import Run, tool

@tool(idempotent=True)
def price(sku: str, quantity: int = 1) -> Decimal: return Decimal(1)
async def stock(sku: str) -> int: return 1
def charge(amount: Decimal, context: dict[str, Any]) -> str: return ""
async def refund(amount: Decimal, context: dict[str, Any]) -> bool: return True
def note(a: int, b: str, context: Any, c: int = 0) -> None: ...
def by_name(a: int, *, context: Any) -> int: return a

async def flow(run: Run) -> None:
    assert_type(await run.call(price, "a", quantity=2), Decimal)
    assert_type(await run.call(stock, sku="a"), int)
    assert_type(await run.call(charge, Decimal(1)), str)
    assert_type(await run.call(refund, amount=Decimal(1)), bool)
    await run.call(price, 1)  # wrong
    await run.call(price, "a", quantiy=2)  # wrong
    await run.call(stock)  # wrong
    await run.call(charge, 1.5)  # wrong
    assert_type(await run.call(note, 1, 'b'), None)
    assert_type(await run.call(by_name, 1), int)
"""


def test_mypy_checks_a_calls_arguments_and_knows_its_result(tmp_path):
    write_files(tmp_path, {"flow.py": TYPED})
    root = Path(__file__).parents[2]  # for its cache
    command = [sys.executable, "-m", "mypy", tmp_path / "flow.py"]
    said = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
    faulted = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    lines = enumerate(TYPED.lstrip().splitlines(), 1)
    assert faulted == {number for number, line in lines if "# wrong" in line}, said

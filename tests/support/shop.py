"""A running shop whose agents reach every state that an operator meets, and its API."""

from contextlib import contextmanager

import httpx

from support.provider import Provider, says
from support.system import LONG_LEASE, System
from support.waiting import wait_until

OWNERS = {"ana": "token-of-ana-7f3a", "on_call": "token-of-on-call-91c2"}
SENDERS = {"web": "token-of-web-55d0", "app": "token-of-app-0b7e"}


def _agent(name, description, *lines):
    common = ["max_concurrent_runs: 20", "concurrency: {key: order}"]
    return "\n".join([f"name: {name}", f"description: {description}", *common, *lines])


def _workflow(name, description, *lines):
    return _agent(name, description, "type: workflow", f"workflow: shop.{name}", *lines)


def _tool(name, description, *lines):
    return _agent(name, description, "type: tool", f"tool_name: shop.{name}", *lines)


PROJECT = {
    "agents/ship.yaml": _tool("ship", "Books a parcel.", "health: {deliverable: shop.booked}"),
    "agents/index.yaml": _tool("index", "Indexes the catalogue."),
    "agents/sync.yaml": _tool("sync", "Copies stock levels.", "health: {stuck_after: 1}"),
    "agents/label.yaml": _tool("label", "Prints a shipping label."),
    "agents/charge.yaml": _workflow("charge", "Charges a card."),
    "agents/saga.yaml": _workflow("saga", "Pays, and takes that back."),
    "agents/archive.yaml": _workflow("archive", "Archives an order's documents."),
    "agents/refund.yaml": _workflow(
        "refund",
        "Refunds an order.",
        "approval: {tools: [shop.pay_back], owner: ana, message: 'Refund this order?'}",
    ),
    "agents/track.yaml": """
        name: track
        description: Follows a parcel's latest status.
        type: workflow
        workflow: shop.track
        concurrency: {key: order, on_conflict: coalesce}
    """,
    "agents/support.yaml": _agent(
        "support",
        "Answers customers.",
        "model: scripted/support",
        "session: {key: input.order}",
        "tools: [shop.pay_back]",
        "approval: {tools: [shop.pay_back], wait: false}",
    ),
    "tools/shop.py": """
        import asyncio, itertools, logging, pathlib
        from keylane import PermanentError, progress, tool

        def ship(payload: dict) -> dict:
            if payload.get("refused"):
                logging.info("asking the carrier")
                raise PermanentError(f"the carrier refused {payload['order']}")
            return payload

        @tool(read_only=True)
        async def index(payload: dict) -> None:
            for products in itertools.count(1):
                progress("products", products)
                await asyncio.sleep(1)

        @tool(read_only=True)
        async def sync(payload: dict) -> None:
            await asyncio.Event().wait()

        def label(payload: dict) -> pathlib.Path:
            path = pathlib.Path('label "é".html')
            path.write_text("<script>alert(1)</script>")
            return path

        @tool(timeout=0.2, settle=0.1)
        async def charge_card(order: str, cents: int) -> dict:
            await asyncio.Event().wait()

        def pay_back(order: str, cents: int) -> str:
            return "paid back"
    """,
    "workflows/shop.py": """
        import asyncio
        from keylane import tool
        from tools.shop import charge_card, pay_back

        async def charge(run, payload):
            return await run.call(charge_card, order=payload["order"], cents=4200)

        async def refund(run, payload):
            cents = payload.get("cents", 1999)
            return await run.call(pay_back, order=payload["order"], cents=cents)

        async def saga(run, payload):
            await run.call(pay_back, order=payload["order"], cents=1)
            if "retry_of" not in run.context:
                await run.call(pay_back, order=payload["order"], cents=-1)
                raise ValueError(payload["order"])
            await run.call(note_receipt)
            try:
                await run.signal(run.context["receipt"])
            finally:
                await run.call(pay_back, order=payload["order"], cents=-1)

        @tool(timeout=0.2, settle=0.1)
        async def note_receipt(context):
            await asyncio.Event().wait()
            context["receipt"] = "never"

        async def track(run, payload):
            return await run.signal("scanned", owner="on-call")

        async def archive(run, payload):
            await run.file(payload["path"])
            await run.signal("go")
            return "archived"
    """,
    "checks/shop.py": """
        import pathlib

        def booked(output, context):
            if output.get("lost") and not pathlib.Path(output["lost"]).exists():
                return {"passed": False, "evidence": "no booking at the carrier"}
            return {"passed": True, "evidence": "booking 77120"}
    """,
}


class Shop:
    def __init__(self, system, node, provider=None):
        self.provider = provider
        self.system = system
        self.node = node
        self.url = node.url
        self.api = self.client(system.token)

    def client(self, token=None):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        limits = httpx.Limits(keepalive_expiry=1)  # well before the server closes a connection
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=60, limits=limits, trust_env=False
        )

    def get(self, path, **query):
        response = self.api.get(f"/api/v1{path}", params=query)
        if response.status_code == 503:  # a busy machine may stall PostgreSQL for a moment
            response = self.api.get(f"/api/v1{path}", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, path, **options):
        return self.api.post(f"/api/v1{path}", **options)

    def send(self, agent, order, **payload):
        response = self.post(f"/agents/{agent}/events", json={"order": order, **payload})
        assert response.status_code == 202, response.text
        return response.json()["run_id"]

    def run(self, run_id, status):
        """The run, once it has this status."""

        def reached():
            run = self.api.get(f"/api/v1/runs/{run_id}").json()
            return run.get("status") == status and run

        return wait_until(reached, what=f"{run_id} to be {status}")

    def verdict(self, run_id, name, **query):
        """The run's verdict, once it is this one."""
        return wait_until(
            lambda: self.get("/verdicts", run_id=run_id, verdict=name, **query)["items"],
            what=f"{run_id} to be {name}",
        )[0]

    def listed(self, path, run_id):
        """The run's item in a list, once it is there."""
        return wait_until(
            lambda: [each for each in self.get(path)["items"] if each["run_id"] == run_id],
            what=f"{run_id} in {path}",
        )[0]

    def quarantine(self, order):
        """A run that is quarantined, because a file that it relies on has changed."""
        name = f"invoice-{order}.pdf"
        self.system.write({name: "as issued"})
        run_id = self.send("archive", order, path=name)
        self.run(run_id, "waiting")
        self.system.write({name: "corrected"})
        assert self.post(f"/runs/{run_id}/signals/go").status_code == 200
        self.run(run_id, "quarantined")
        return run_id


@contextmanager
def open_shop(services, folder, more=None):
    """`more` has files to add to the project. In them, ${KEYLANE_ENVIRONMENT} is filled in."""
    tokens = {f"KEYLANE_API_TOKEN_{owner.upper()}": token for owner, token in OWNERS.items()}
    tokens |= {f"KEYLANE_SEND_TOKEN_{name.upper()}": token for name, token in SENDERS.items()}
    env = tokens | LONG_LEASE
    with Provider() as provider, System(services, folder, env | provider.env) as system:
        provider.script("support", lambda _: says("Your parcel left <b>today</b>."))
        name = "${KEYLANE_ENVIRONMENT}", system.environment
        system.write(PROJECT | {path: text.replace(*name) for path, text in (more or {}).items()})
        yield Shop(system, system.start(), provider)

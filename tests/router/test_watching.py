"""When a path that finds nothing makes a warning, and what the warning says."""

import json

import pytest
from support.system import write_files

from keylane.project.loader import load_project
from keylane.router.notices import Notices, version_of
from keylane.router.position_records import DeployedConnector, Topology
from keylane.router.watching import RUNS, Watch, hint

FIRST_RUN, LATER_RUN = RUNS


def project_with(folder, key=None, of_agent=(), **fields):
    agent = {"name": "ship", "description": "Echo", "type": "tool", "tool_name": "echo.echo"}
    agent.update(of_agent)
    connector = {"mode": "inbound", "config": {"topic": "orders"}, "agents": ["ship"]}
    files = {
        "tools/echo.py": 'def echo(payload):\n    """Echo."""\n    return payload\n',
        "agents/ship.yaml": json.dumps(agent | ({"concurrency": {"key": key}} if key else {})),
        "connectors/orders.yaml": json.dumps(connector | fields),
    }
    write_files(folder, files)
    return load_project(folder)


class Router:
    """As far as watching goes. `notices` stands for the topic that all routers share."""

    def __init__(self, project, notices=None):
        [connector] = project.connectors
        deployed = {"orders": DeployedConnector(version_of(project, connector), [])}
        self.own = Notices(Topology([], [], connectors=deployed))
        self.watch = Watch(self.own, connector, project.agents["ship"])
        self.notices, self.offset = {} if notices is None else notices, 0

    def route(self, event, times=1, step=1):
        for _ in range(times):
            self.offset += step
            event = event | {"_kafka": {"partition": 0, "offset": self.offset}}
            if not self.watch.when or self.watch.holds(event):
                self.watch.routed(event, event.get("id"), event.get("lsn"))
                tier = event.get("tier")
                self.watch.stamped(event, event.get("org"), tier if type(tier) is int else None)
        self.own.publish(self)
        return sorted(each.path for each in self.notices.values() if each.message)

    def write_notices(self, notices):
        self.notices |= {each.id: each for each in notices}


@pytest.mark.parametrize(
    ("when", "event", "paths"),
    [
        ("input.op in ['c', 'u']", {"payload": {"op": "c"}}, ["input.op"]),
        ("input.op in ['c', 'u']", {"op": "d"}, []),
        ("input.op != 'd'", {}, ["input.op"]),
        ("input.op == 'c' and input.after.stat == 1", {"op": "c"}, ["input.after.stat"]),
        ("input.op == 'c' and input.after.state == 1", {"op": "d"}, []),
        ("input.after", {"after": None}, []),
        ("input.after", {}, ["input.after"]),
        ("not input.deleted", {}, []),
        ("input.error == null", {}, []),
        ("input['ce-type'] == 'a'", {}, ["input['ce-type']"]),
    ],
)
def test_a_condition_warns_only_of_a_path_that_it_needs_and_lacks(tmp_path, when, event, paths):
    assert Router(project_with(tmp_path, when=when)).route(event, 100) == paths


def test_a_warning_takes_a_run_of_events_and_any_router_clears_it(tmp_path):
    project = project_with(tmp_path, "id", event_id="lsn")
    one = Router(project)
    assert one.route({}) == []
    assert one.route({}, 5, step=0) == []  # an aborted transaction meets the same record again
    assert one.route({}, FIRST_RUN - 1) == ["id", "lsn"]

    other = Router(project, one.notices)
    assert other.route({}, 0) == one.route({}, 0) == ["id", "lsn"]
    assert other.route({"id": "a"}) == ["lsn"]
    assert one.route({}, 0) == ["lsn"]
    assert other.route({"lsn": "1"}, LATER_RUN - 1) == []
    assert other.route({"lsn": "1"}) == ["id"]


def test_a_missing_tenant_warns_and_a_priority_only_if_it_is_no_number(tmp_path):
    project = project_with(tmp_path / "a", of_agent={"tenant": {"key": "org"}, "priority": "tier"})
    router = Router(project)
    assert router.route({}, FIRST_RUN) == ["org"]
    assert router.route({"org": "a", "tier": "gold"}, FIRST_RUN) == ["tier"]
    assert any("tier is not a number" in (it.message or "") for it in router.notices.values())
    assert router.route({"org": "a", "tier": 0}) == []
    mended = project_with(tmp_path / "b", of_agent={"tenant": {"key": "org"}, "priority": "rank"})
    assert len({version_of(it, it.connectors[0]) for it in (project, mended)}) == 2


def test_a_connectors_version_follows_its_fields_and_its_agents_keys(tmp_path):
    def version(name, key, **fields):
        project = project_with(tmp_path / name, key, **fields)
        return version_of(project, project.connectors[0])

    assert version("a", "id") == version("b", "id")
    assert len({version("c", "id"), version("d", "no"), version("e", "id", when="input.a")}) == 3


def test_a_hint_names_fields_and_quotes_no_value():
    event = {"after": {"order_id": "s3cret", "ann@example.com": 1}, "op": "c", "_kafka": {}}
    said = hint(event, ["after", "id"], "json")
    assert said == "Fields at the top level: after, op. In after: order_id, 1 more."
    assert hint({"after": None}, ["after", "id"], "json").endswith("after is null.")
    assert hint({f"f{n}": n for n in range(1000)}, ["id"], "json").endswith("f11, 988 more.")
    wrapped = {"schema": {}, "payload": {"op": "c", "source": {}}}
    assert "`format: debezium`" in hint(wrapped, ["op"], "json")
    assert "under `payload`" in hint({"schema": {}, "payload": {"id": 1}}, ["id"], "json")


def test_debeziums_heartbeats_make_no_warning(tmp_path):
    router = Router(project_with(tmp_path, format="debezium", when="input.op in ['c']"))
    assert router.route({"ts_ms": 1}, 100) == []
    assert router.route({"ts_ms": 1, "id": 1}, FIRST_RUN) == ["input.op"]


def test_a_connectors_version_follows_its_codec(tmp_path):
    def version(result):
        write_files(tmp_path, {"codecs/a.py": f"def f(value, headers):\n    return {result}\n"})
        project = project_with(tmp_path, decode="a.f")
        return version_of(project, project.connectors[0])

    assert version("value") != version("{}")

"""The fields of an agent's file reach the claim, on real nodes."""

from support.waiting import wait_until

from keylane.store.database import connect, scalar

PROJECT = {
    "agents/reply.yaml": """
        name: reply
        description: Answers.
        type: tool
        tool_name: main.reply
        max_concurrent_runs: 4
        subject: who
        rate_limit: 4/second
        tenant: {key: who, rate_limit: 10/hour}
    """,
    "tools/main.py": """
        from keylane import tool

        @tool(read_only=True)
        def reply(payload):
            return "ok"
    """,
}


def test_limits_hold_through_a_kill_and_an_erased_tenant_is_not_published(system):
    source = system.topic("in", partitions=1)
    connector = f"{{mode: inbound, agents: [reply], config: {{topic: {source}}}}}"
    system.write(PROJECT | {"connectors/in.yaml": connector})
    system.start()
    doomed = system.start("worker")
    system.produce(source, [{"who": "ana"}] * 13)
    system.results(4)
    doomed.kill()
    system.results(10)
    system.produce(source, [{"who": "bo"}])
    done = system.results(11)
    assert [(each["tenant"], each["status"]) for each in done[10:]] == [("bo", "completed")]
    with connect(system.settings) as db:
        starts = scalar(db, "select array(select started_at from ended order by 1)")
        assert len(starts) == 11
        assert min(b - a for a, b in zip(starts, starts[4:], strict=False)) >= 1_000_000

        assert system.cli("erase", "--key", "ana", "--yes").returncode == 0
        for result in system.results(14)[11:]:
            assert (result["status"], result["tenant"]) == ("cancelled", None)
            assert "tenant" not in result["context"]
        wait_until(lambda: not scalar(db, "select count(*) from turns"), what="tenants to go")

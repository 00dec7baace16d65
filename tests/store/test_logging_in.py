"""A server that is away is waited for. One that refuses is not."""

import pytest
from support.postgres import own_postgres, pgbouncer
from support.waiting import wait_until

from keylane.errors import KeylaneError, Unreachable
from keylane.local.ports import free_port
from keylane.store.migrate import migrate


def refusal(settings):
    with pytest.raises(KeylaneError) as failure:
        migrate(settings)
    assert not isinstance(failure.value, Unreachable), failure.value
    return str(failure.value)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"password": "wrong"}, "password authentication failed"),
        ({"password": ""}, "no password supplied"),
        ({"user": "stranger"}, "password authentication failed"),
        ({"dbname": "missing"}, '"missing" does not exist'),
        ({"sslmode": "require"}, "does not support SSL"),
        ({"sslmode": "sure"}, "invalid sslmode"),
        ({"options": "-c no_such=1"}, "no_such"),
    ],
)
def test_a_mistake_in_the_url_is_no_outage(server, at, mistake, cause):
    assert cause in refusal(at(server.url, **mistake))


def test_pgbouncer_refuses_mistakes_and_passes_an_outage_on(server, at):
    with pgbouncer(server.url) as pooled:
        assert "authentication failed" in refusal(at(pooled, password="wrong"))
        assert "missing" in refusal(at(pooled, dbname="missing"))
    nowhere = at(server.url, port=free_port()).database()
    with pgbouncer(nowhere, client_login_timeout=1) as pooled, pytest.raises(Unreachable):
        migrate(at(pooled))


def test_a_server_that_is_full_is_waited_for(server, admin, at):
    admin.execute("create role crowded login password 'p' connection limit 0")
    with pytest.raises(Unreachable, match="too many connections"):
        migrate(at(server.url, user="crowded", password="p"))


def test_a_server_that_is_away_or_starting_is_waited_for(tmp_path, at):
    with own_postgres(tmp_path / "postgres", hot_standby="off", fsync="off") as server:
        server.stop()
        with pytest.raises(Unreachable, match="Connection refused"):
            migrate(at(server.url))
        # A standby with no primary stays in recovery.
        (server.folder / "server/data/standby.signal").touch()
        server.launch()
        wait_until(lambda: "standby mode" in server.log.read_text(), what="recovery")
        with pytest.raises(Unreachable, match="the database system is"):
            migrate(at(server.url))

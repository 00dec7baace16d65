"""`keylane dev` as a real process, in a closed folder with an awkward name."""

import json
import stat
import subprocess
from contextlib import closing, suppress

import psutil
import psycopg
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic
from support.nodes import KEYLANE, Node, environ
from support.system import write_files
from support.topics import Reader
from support.waiting import wait_until

from keylane.local.services import publish_env_file
from keylane.settings import ENV_FILE, load_settings, settings_from

FLUSH = "log.flush.interval.messages"
POSTMASTER_PID = ".keylane/postgres/server/data/postmaster.pid"
PROJECT = {
    "agents/echo.yaml": """
        name: echo
        description: Returns what it is given.
        type: tool
        tool_name: echo.echo
    """,
    "tools/echo.py": """
        def echo(payload: dict) -> str:
            return payload["say"]
    """,
}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "café, 100% closed"
    folder.mkdir(mode=0o700)
    write_files(folder, PROJECT)
    return folder


@pytest.fixture
def dev(project, tmp_path):
    started = []

    def start(*options, **variables):
        log_path = tmp_path / f"dev-{len(started)}.log"
        node = Node(["dev", *options], directory=project, variables=variables, log_path=log_path)
        started.append(node)
        wait_until(lambda: "Ready." in node.log or not node.running, what="dev", timeout=180)
        return node

    yield start
    for node in started:
        node.kill()
        print(node.log)


def descendants(node):
    return psutil.Process(node.pid).children(recursive=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def listening_hosts(processes):
    return {
        connection.laddr.ip
        for connection in psutil.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
        and connection.pid in {process.pid for process in processes}
    }


def test_services_are_private_and_durable_and_end_with_their_parent(dev, project):
    first = dev("--services-only")
    assert first.running
    settings = load_settings(project)
    before = (project / ENV_FILE).read_text()
    processes = descendants(first)

    assert stat.S_IMODE((project / ENV_FILE).stat().st_mode) == 0o600
    assert stat.S_IMODE(project.stat().st_mode) == 0o700
    assert listening_hosts(processes) == {"127.0.0.1"}
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(settings.database(), password="wrong")
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    assert b".keylane" not in subprocess.check_output(["git", "status", "--short"], cwd=project)

    second = dev("--services-only")
    assert second.wait() == 1
    assert second.log.startswith("keylane: Another `keylane dev` is using")
    assert (project / ENV_FILE).read_text() == before

    admin = AdminClient(settings.kafka_client() | {"log_level": 0})
    broker = ConfigResource("broker", "1")
    assert admin.describe_configs([broker])[broker].result()[FLUSH].value == "1"
    admin.create_topics([NewTopic("kept", 1)])["kept"].result()
    producer = Producer(settings.kafka_client() | {"log_level": 0})
    producer.produce("kept", b"7")
    assert producer.flush(60) == 0
    with psycopg.connect(settings.database()) as connection:
        assert connection.execute("SHOW fsync").fetchone() == ("on",)
        connection.execute("CREATE TABLE kept AS SELECT 7 AS number")

    first.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), what="every child to end")
    assert not (project / ENV_FILE).exists()

    third = dev("--services-only")
    assert load_settings(project).api_token == settings.api_token
    settings = load_settings(project)
    with closing(Reader(settings.kafka_bootstrap_servers, "kept")) as reader:
        assert wait_until(reader.values, what="the record") == [7]

    # A server that dies is started again.
    postmaster = psutil.Process(int((project / POSTMASTER_PID).read_text().split()[0]))
    postmaster.kill()
    wait_until(lambda: not is_alive(postmaster), what="PostgreSQL to end")
    assert wait_until(lambda: kept_rows(settings), what="PostgreSQL to return") == [(7,)]

    processes = descendants(third)
    assert third.stop() == 0
    assert not any(map(is_alive, processes))
    assert not (project / ENV_FILE).exists()


def kept_rows(settings):
    with suppress(psycopg.OperationalError), psycopg.connect(settings.database()) as connection:
        return connection.execute("SELECT number FROM kept").fetchall()
    return None


def test_dev_runs_every_role_and_other_commands_find_it(dev, project):
    node = dev(KEYLANE_PARTITIONS="1", KEYLANE_DATABASE_URL="not this one")
    assert node.running
    settings = load_settings(project)
    node.url = f"http://{settings.http_address}"

    assert node.get("/readyz") == (200, "ready\n")
    assert f"{node.url}/login?token={settings.api_token.get_secret_value()}" in node.log
    assert "KEYLANE_DATABASE_URL" in node.log
    assert settings.partitions == 1
    sent = subprocess.run(
        [*KEYLANE, "send", "echo", '{"say": "hello"}', "--wait", "--json"],
        cwd=project,
        env=environ({}),
        capture_output=True,
        timeout=90,
    )
    assert sent.returncode == 0, sent.stderr
    assert json.loads(sent.stdout)["output"] == "hello"
    assert node.stop() == 0


def test_a_bad_project_is_refused_before_anything_starts(dev, project):
    (project / "agents/echo.yaml").write_text("name: echo\ndescriptoin: A slip.\n")

    node = dev()

    assert node.wait() == 2
    assert "echo.yaml" in node.log
    assert not (project / ".keylane").exists()


def test_other_commands_are_given_what_decoding_depends_on(tmp_path):
    shared = {
        "KEYLANE_SCHEMA_REGISTRY_URL": "http://127.0.0.1:8081",
        "KEYLANE_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO": "ann:a long password",
        "KEYLANE_HASH_SEED": "7",
    }
    (tmp_path / ENV_FILE).parent.mkdir()
    with publish_env_file(settings_from(shared, tmp_path), None):
        assert shared.items() <= load_settings(tmp_path).variables.items()

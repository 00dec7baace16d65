"""Keylane as a user runs it: a project folder, real processes, and a fresh environment.

with System(services, folder) as system:          # or the `system` fixture
    orders = system.topic("orders")
    system.write({"agents/ship.yaml": ..., "connectors/orders.yaml": f"... {orders} ..."})
    node = system.start()
    system.produce(orders, [{"id": 1}])
    [result] = system.results(1)
"""

import json
import secrets
import subprocess
from functools import cached_property
from pathlib import Path
from textwrap import dedent

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from keylane.local.ports import LOOPBACK, free_port
from keylane.settings import settings_from
from keylane.streams import clients
from support.nodes import KEYLANE, Node, environ
from support.services import fresh_variables, remove_environment
from support.topics import Reader
from support.waiting import wait_until

LOG_LINES_SHOWN = 60
# For several workers of which none is to be taken over, however busy the machine.
LONG_LEASE = {"KEYLANE_LEASE_SECONDS": "15"}


def write_files(folder, files):
    """Write {relative path: text}, dedented. Bytes are written as given."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(content, str)
        path.write_bytes(dedent(content).lstrip("\n").encode() if is_text else content)


class System:
    # Those now open, whose logs a failing test shows.
    open = []  # noqa: RUF012
    # What new nodes and commands are run with. `support.commits` gives that of another version.
    command = KEYLANE

    def __init__(self, services, folder, env=None):
        """`folder` gets the project, artifacts and logs. `env` is for every process."""
        self.services = services
        self.folder = Path(folder)
        self.directory = self.folder / "project"
        self.directory.mkdir(parents=True, exist_ok=True)
        self.token = secrets.token_hex(16)
        self.env = fresh_variables(services) | {
            "KEYLANE_LEASE_SECONDS": "2",
            "KEYLANE_API_TOKEN": self.token,
            "KEYLANE_ARTIFACTS": str(self.folder / "artifacts"),
            **(env or {}),
        }
        self.environment = self.env["KEYLANE_ENVIRONMENT"]
        self.nodes = []
        self._readers = {}

    def __enter__(self):
        System.open.append(self)
        return self

    def __exit__(self, kind, *_):
        System.open.remove(self)
        for node in self.nodes:
            node.kill()
        for reader in self._readers.values():
            reader.close()
        for client in ("_producer", "admin"):
            vars(self).pop(client, None)
        if kind:
            print(self.logs())
        remove_environment(self.services, self.environment)

    @property
    def settings(self):
        """What the nodes have, for calling Keylane's code in the test's own process."""
        variables = {name: str(value) for name, value in self.env.items() if value is not None}
        return settings_from(variables, self.directory)

    def logs(self):
        return "\n".join(
            line
            for node in self.nodes
            for line in (f"--- {node.log_path}", *node.log.splitlines()[-LOG_LINES_SHOWN:])
        )

    def write(self, files, directory=None):
        write_files(directory or self.directory, files)

    def start(self, *roles, directory=None, env=None, wait=True):
        """Run these roles, or all, in a new process, and wait until it is ready."""
        address = {"KEYLANE_HTTP_ADDRESS": f"{LOOPBACK}:{free_port()}"}
        node = Node(
            ["run", *(f"--role={role}" for role in roles)],
            directory=directory or self.directory,
            variables=self.env | address | (env or {}),
            log_path=self.folder / f"node-{len(self.nodes) + 1}.log",
            command=self.command,
        )
        self.nodes.append(node)
        return node.wait_ready() if wait else node

    def cli(self, *arguments, directory=None, env=None, input=None, timeout=90):
        """Run a command in the project folder, whatever its exit status."""
        return subprocess.run(
            [*self.command, *map(str, arguments)],
            cwd=directory or self.directory,
            env=environ(self.env | (env or {})),
            input=input or "",
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def json(self, *arguments, **options):
        """What a command prints with --json: one object for `show`, a list for the others."""
        done = self.cli(*arguments, "--json", **options)
        assert done.returncode == 0, f"keylane {arguments}: {done.stderr}"
        if "show" in arguments[:2]:
            return json.loads(done.stdout)
        return [json.loads(line) for line in done.stdout.split("\n") if line]

    def topic(self, name, partitions=2, config=None):
        """Create a source topic, and give its full name, which no other test has."""
        topic = f"{name}-{self.environment}"
        self.admin.create_topics([NewTopic(topic, partitions, config=config or {})])[topic].result()
        # Returns once each partition's leader takes writes.
        clients.end_offsets(self.admin, [(topic, number) for number in range(partitions)])
        return topic

    def produce(self, topic, values, key=None, headers=None, **options):
        """Write values as JSON, but bytes and None as they are, and wait until they are stored.

        `key` and `headers` may be functions of the value.
        """
        errors = []
        for value in values:
            self._producer.produce(
                self._full_name(topic),
                value if value is None or isinstance(value, bytes) else json.dumps(value),
                key(value) if callable(key) else key,
                headers=(headers(value) if callable(headers) else headers) or {},
                on_delivery=lambda error, _: errors.append(error),
                **options,
            )
        assert self._producer.flush(60) == 0
        assert not any(errors), errors[0]

    def messages(self, name, count=0, timeout=60):
        """A topic's committed Kafka messages so far, once there are at least `count`.

        `name` is one of Keylane's, such as "dead-letters", or a name that `topic` gave.
        """
        return _at_least(count, self._reader(name).messages, name, timeout)

    def read(self, name, count=0, timeout=60):
        """Like `messages`, but their JSON values."""
        return _at_least(count, self._reader(name).values, name, timeout)

    def results(self, count=0, timeout=60):
        return self.read("results", count, timeout)

    def verdicts(self):
        """The latest verdict record of each run so far, by run id."""
        return {record["run_id"]: record for record in self.read("verdicts")}

    @cached_property
    def admin(self):
        return AdminClient({"bootstrap.servers": self.services.kafka, "log_level": 0})

    @cached_property
    def _producer(self):
        return Producer(
            {
                "bootstrap.servers": self.services.kafka,
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "message.max.bytes": 20_000_000,
                "queue.buffering.max.messages": 0,
                "log_level": 0,
            }
        )

    def _full_name(self, name):
        return name if self.environment in name else f"keylane.{self.environment}.{name}"

    def _reader(self, name):
        topic = self._full_name(name)
        if topic not in self._readers:
            self._readers[topic] = Reader(self.services.kafka, topic)
        return self._readers[topic]


def _at_least(count, read, name, timeout):
    try:
        wait_until(lambda: len(read()) >= count, timeout=timeout)
    except AssertionError:
        message = f"Waited {timeout} s for {count} records on {name}; saw {len(read())}"
        raise AssertionError(message) from None
    return read()

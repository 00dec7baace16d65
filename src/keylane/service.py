"""A node's roles, and the contract of the services that they are made of."""

import threading
from enum import StrEnum
from typing import Protocol


class Role(StrEnum):
    ROUTER = "router"
    SCHEDULER = "scheduler"
    WORKER = "worker"
    HEALTH = "health"
    API = "api"


class Service(Protocol):
    """One long-running part of a node. The node gives each its own thread.

    The constructor must not wait on the network.
    """

    name: str

    @property
    def ready(self) -> bool:
        """Whether it is connected and doing its job now. Read from other threads."""

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set, then hand over cleanly and return.

        An outage of Kafka or PostgreSQL is waited out, with `ready` false. An exception ends
        the node: a `KeylaneError` with its message, anything else as a bug.
        """

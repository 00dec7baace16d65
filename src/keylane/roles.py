"""The roles that a node can have."""

from enum import StrEnum


class Role(StrEnum):
    ROUTER = "router"
    SCHEDULER = "scheduler"
    WORKER = "worker"
    HEALTH = "health"
    API = "api"

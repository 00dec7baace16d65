"""Services of these tests' own, which they stop and start."""

import pytest
from support.services import Services
from support.system import System

from keylane.local.services import embedded_services

PROMPT_CLEANING = {
    "log.initial.task.delay.ms": "0",
    "log.retention.check.interval.ms": "500",
    "log.cleaner.backoff.ms": "200",
    "log.cleaner.min.cleanable.ratio": "0.01",
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("services")
    with embedded_services(folder, kafka_properties=PROMPT_CLEANING) as services:
        yield services


@pytest.fixture
def system(own, tmp_path):
    with System(Services(own.kafka, own.database), tmp_path) as system:
        yield system
        own.restart_ended()

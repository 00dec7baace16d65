"""The fixtures that every area's tests share."""

import os
from contextlib import ExitStack

import hypothesis
import pytest
import structlog
from support.services import Services, fresh_variables, provide_services, remove_environment
from support.system import System
from support.world import World

from keylane import receipts, scrubbing
from keylane.local import ports
from keylane.settings import settings_from

# `seeded` tries the same examples each time. `make test-properties` tries many new ones.
PATIENT = {"deadline": None, "suppress_health_check": [hypothesis.HealthCheck.too_slow]}
hypothesis.settings.register_profile("seeded", derandomize=True, **PATIENT)
hypothesis.settings.register_profile(
    "fresh", derandomize=False, max_examples=1000, print_blob=True, **PATIENT
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

SERVICES = pytest.StashKey[Services]()


def _services_of_this_run(config):
    if SERVICES not in config.stash:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        config.stash[SERVICES] = stack.enter_context(provide_services())
    return config.stash[SERVICES]


def pytest_configure(config):
    """A port stays unbound while its server starts, so each xdist worker has ports of its own."""
    if worker := getattr(config, "workerinput", None):
        number = int(worker["workerid"].removeprefix("gw"))
        ports._PORTS = ports._PORTS[number :: worker["workercount"]]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Under xdist the controller owns the services, because it outlives every worker."""
    node.workerinput["services"] = list(_services_of_this_run(node.config))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [("Node logs", system.logs()) for system in System.open]
    return report


@pytest.fixture(scope="session")
def services(pytestconfig):
    if hasattr(pytestconfig, "workerinput"):
        return Services(*pytestconfig.workerinput["services"])
    return _services_of_this_run(pytestconfig)


@pytest.fixture(scope="module", autouse=True)
def default_logging():
    """A command that ran in this process has set up logging, past which no test could capture."""
    structlog.reset_defaults()
    configure = structlog.configure
    with pytest.MonkeyPatch.context() as patch:
        uncached = {"cache_logger_on_first_use": False}
        patch.setattr(structlog, "configure", lambda **given: configure(**given | uncached))
        yield


@pytest.fixture(autouse=True)
def no_receipts_left_sending():
    """Their broker or issuer is gone, which they would log amid a later test's output."""
    yield
    while receipts._draining:
        producer = receipts._draining.pop()._producer
        producer.purge()
        producer.flush(0)


def _forgetting_secrets():
    """Settings tell the scrubber their secrets for the life of the process.

    One test's would be hidden in the messages of whichever tests its process ran next.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_remembered", "_declared"):
            patch.setattr(scrubbing, name, getattr(scrubbing, name))
        yield


secrets_of_a_module = pytest.fixture(_forgetting_secrets, scope="module", autouse=True)
secrets_of_a_test = pytest.fixture(_forgetting_secrets, autouse=True)


@pytest.fixture
def settings(services, tmp_path):
    """A fresh environment. Topics with its name in theirs are deleted afterwards."""
    settings = settings_from(fresh_variables(services), tmp_path)
    yield settings
    remove_environment(services, settings.environment)


@pytest.fixture
def system(services, tmp_path):
    with System(services, tmp_path) as system:
        yield system


@pytest.fixture
def fresh_world(services, tmp_path):
    with World(services, tmp_path) as world:
        yield world

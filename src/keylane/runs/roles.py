"""The services that the worker and api roles share."""

from keylane.runs.housekeeping import Housekeeper
from keylane.runs.intake import Intake
from keylane.runs.outbox import Relay
from keylane.service import Service
from keylane.settings import Settings


def shared_services(settings: Settings) -> list[Service]:
    return [Intake(settings), Relay(settings), Housekeeper(settings)]

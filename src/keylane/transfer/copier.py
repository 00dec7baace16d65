"""What the three copiers share."""

from keylane.settings import Settings
from keylane.store.reconnect import DatabaseService
from keylane.streams.stalls import Stalls


class Copier(DatabaseService):
    """It is not ready while it is stuck, whatever it has set."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._stalls = Stalls(settings, self.name)
        self._serving = False

    @property
    def ready(self) -> bool:
        return self._serving and not self._stalls.stuck

    @ready.setter
    def ready(self, serving: bool) -> None:
        self._stalls.turn()
        self._serving = serving

"""Whether this machine can run the browser tools, and with which Chromium."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec

from keylane.errors import UsageError
from keylane.project.model import Project
from keylane.settings import Settings

USUAL_NAMES = ("chromium", "chromium-browser", "google-chrome")


@dataclass
class Installation:
    configured: str | None = None
    sandbox: bool = True

    def program(self) -> str | None:
        names = [self.configured] if self.configured else USUAL_NAMES
        return next(filter(None, map(shutil.which, names)), None)

    def problem(self) -> str | None:
        """Why the browser cannot start here, if it cannot."""
        if not find_spec("playwright"):
            return "Playwright is not installed. Install Keylane with its `browser` extra"
        if self.program():
            return None
        if self.configured:
            return f"KEYLANE_CHROMIUM names {self.configured}, which is not a program"
        return "there is no `chromium` on the PATH. Install it, or name it in KEYLANE_CHROMIUM"


installation = Installation()


def require_browser(settings: Settings, project: Project) -> None:
    """Call before a worker starts: it takes the settings, and refuses what could never work."""
    installation.configured, installation.sandbox = settings.chromium, settings.browser_sandbox
    users = [agent.name for agent in project.agents.values() if agent.builtin_tools]
    if users and (problem := installation.problem()):
        raise UsageError(f"The agent {users[0]} uses the browser tools, but {problem}.")

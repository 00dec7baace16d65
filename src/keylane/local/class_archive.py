"""An archive of the classes that Kafka loads, which halves the time it takes to start."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from keylane.errors import KeylaneError
from keylane.local.cache import cache_folder, filling
from keylane.local.programs import version_text


class ClassArchive:
    """The first broker to stop cleanly writes it to `draft`, and later ones map it."""

    def __init__(self, java: Path, jars: Sequence[Path], draft: Path) -> None:
        version = version_text(java)
        # Java uses an archive only with the very files that it was made from.
        made_from = repr([version, *((jar, jar.stat().st_mtime) for jar in jars)])
        name = hashlib.sha256(made_from.encode()).hexdigest()[:16]
        self._path = cache_folder() / "classes" / f"{name}.jsa"
        self._draft = draft
        # It is a layer over the JDK's own archive, which some builds do not have.
        self._possible = "sharing" in version
        draft.unlink(missing_ok=True)

    def reading(self) -> list[str]:
        return [f"-XX:SharedArchiveFile={self._path}"] if self._path.exists() else []

    def reading_or_writing(self) -> list[str]:
        writing = [f"-XX:ArchiveClassesAtExit={self._draft}"] if self._possible else []
        return self.reading() or writing

    def keep(self) -> None:
        """Call only after a clean exit: a kill may leave half a draft."""
        if self._draft.exists():
            # It only saves time, so a full or read-only cache is no reason to fail a stop.
            with suppress(OSError, KeylaneError), filling(self._path.parent):
                moved = Path(shutil.move(self._draft, self._path.with_suffix(".new")))
                with moved.open("rb") as file:
                    os.fsync(file.fileno())
                moved.replace(self._path)

"""A real PostgreSQL server as a child process."""

import os
import pwd
import shutil
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from keylane.local.files import stored_secret
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import Server
from keylane.local.programs import find_postgres

USER = "keylane"
UNPRIVILEGED_ACCOUNT = "nobody"

PARAMETERS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "fsync": "on",
    "max_connections": "300",
    "shared_buffers": "256MB",
    "max_wal_size": "2GB",
    # Compiling a query takes longer than any of Keylane's takes to run.
    "jit": "off",
    "log_checkpoints": "off",
}


class Postgres(Server):
    name = "PostgreSQL"
    stop_signal = signal.SIGINT  # "fast": does not wait for clients to leave
    orphan_signal = signal.SIGQUIT  # "immediate", but frees its shared memory

    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        parameters: Mapping[str, str] | None = None,
        major: int | None = None,
    ) -> None:
        super().__init__(folder)
        self._major = major  # of new data
        self.port = port or free_port()
        self._parameters = {**PARAMETERS, "port": str(self.port), **(parameters or {})}
        # All that the server's account owns. The folder above stays ours, and closed.
        self._home = self.folder / "server"
        self._data = self._home / "data"

    @property
    def url(self) -> str:
        return f"postgresql://{USER}:{self._password()}@{LOOPBACK}:{self.port}/postgres"

    def _password(self) -> str:
        return stored_secret(self.folder / "password")

    def _launch(self) -> None:
        self._home.mkdir(mode=0o700, exist_ok=True)
        version = self._data / "PG_VERSION"
        major = int(version.read_text()) if version.exists() else self._major
        with self._as_server_account() as (home, options):
            programs = find_postgres(major, options.get("user"))
            if not self._data.exists():
                self._initialise(programs, home, options)
            # We hold the lock, so this is stale, even if another process now has its number.
            (self._data / "postmaster.pid").unlink(missing_ok=True)
            parameters = [f"--{name}={value}" for name, value in self._parameters.items()]
            self._spawn([programs / "postgres", "-D", home / "data", *parameters], **options)

    def _initialise(self, programs: Path, home: Path, options: dict[str, Any]) -> None:
        """Make the data under another name first, so that a crash leaves none half made."""
        draft, password = self._home / "draft", self._home / "password"
        shutil.rmtree(draft, ignore_errors=True)
        password.write_text(self._password())
        os.chown(password, options.get("user", -1), -1)
        command = [
            str(programs / "initdb"),
            f"--pgdata={home / draft.name}",
            f"--username={USER}",
            f"--pwfile={home / password.name}",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--locale=C",
        ]
        self._format_data(command, **options)
        password.unlink()
        draft.rename(self._data)

    @contextmanager
    def _as_server_account(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """The server's path to its home, and the options that start a process as its account.

        PostgreSQL refuses to run as root, and another account may not pass through the folders
        above the data. So it is handed its home already open, and names it by the descriptor.
        """
        options: dict[str, Any] = {"cwd": "/", "env": {"PATH": os.defpath, "LC_ALL": "C"}}
        if os.geteuid() != 0:
            yield self._home, options
            return
        if self._home.stat().st_uid == 0:
            account = pwd.getpwnam(UNPRIVILEGED_ACCOUNT)
            for path in (*self._home.rglob("*"), self._home):
                os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)
        owner = self._home.stat()
        options |= {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
        descriptor = os.open(self._home, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield Path(f"/proc/self/fd/{descriptor}"), options | {"keep_open": [descriptor]}
        finally:
            os.close(descriptor)

    def _is_ready(self) -> bool:
        # The server keeps its state on the last line of this file, which is what pg_ctl reads.
        try:
            return (self._data / "postmaster.pid").read_text().split()[-1:] == ["ready"]
        except FileNotFoundError:
            return False

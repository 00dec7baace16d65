"""Finds Java and PostgreSQL on the machine, or fetches conda-forge's builds."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

from platformdirs import site_cache_path

from keylane.errors import Unreachable
from keylane.local.files import cache_folder, cache_lock

OLDEST_JAVA = 17
OLDEST_POSTGRES = 14
FETCHED_JAVA = 21
FETCHED_POSTGRES = 17

# Packages keep the server's programs off the PATH.
POSTGRES_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql@*/bin",
    "/usr/local/opt/postgresql@*/bin",
)


def find_java() -> Path:
    home = os.environ.get("JAVA_HOME")
    for found in (home and shutil.which("java", path=Path(home, "bin")), shutil.which("java")):
        if found and _major_version(Path(found)) >= OLDEST_JAVA:
            return Path(found)
    return _from_conda_forge("openjdk", FETCHED_JAVA, cache_folder()) / "lib/jvm/bin/java"


def find_postgres(major: int | None, user: int | None) -> Path:
    """A folder with `postgres` and `initdb` that `user` may run.

    Existing data can be opened only by its own `major` version.
    """
    for folder in _postgres_folders():
        version = _major_version(folder / "postgres", user)
        if version == major or (major is None and version >= OLDEST_POSTGRES):
            return folder
    cache = _machine_cache() if os.geteuid() == 0 else cache_folder()
    return _from_conda_forge("postgresql", major or FETCHED_POSTGRES, cache) / "bin"


def _machine_cache() -> Path:
    """Under root the server runs as another user, who cannot reach into root's own cache."""
    folder = site_cache_path("keylane")
    with suppress(OSError):  # it exists, or `cache_lock` will say why it cannot
        folder.mkdir()
        folder.chmod(0o755)
    return folder


def _postgres_folders() -> Iterator[Path]:
    for pattern in POSTGRES_FOLDERS:
        yield from map(Path, sorted(glob(pattern), reverse=True))
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent


def version_text(program: Path, user: int | None = None) -> str:
    """Empty for a program that is not there, or too old to know `--version`."""
    try:
        answer = subprocess.run(
            [program, "--version"], capture_output=True, text=True, check=True, user=user
        )
    except (OSError, subprocess.CalledProcessError):
        return ""
    return answer.stdout


def _major_version(program: Path, user: int | None = None) -> int:
    number = re.search(r"\d+", version_text(program, user))
    return int(number[0]) if number else 0


def _from_conda_forge(package: str, major: int, cache: Path) -> Path:
    prefix = cache / f"{package}-{major}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    with cache_lock(cache):
        if not complete.exists():
            print(f"Fetching {package} {major} from conda-forge into {cache}", file=sys.stderr)
            # A process of its own gives the files their own umask, and keeps rattler's threads
            # and memory out of the node.
            installer = [sys.executable, "-P", "-m", "keylane.local.conda"]
            command = [*installer, f"{package} {major}.*", str(prefix)]
            if subprocess.run(command, stdout=sys.__stderr__, umask=0o022).returncode:
                raise Unreachable(
                    f"{package} {major} is not on this machine and could not be fetched from "
                    "conda-forge. Check the network, or install it and put it on the PATH."
                )
            complete.touch()
    return prefix

"""Keylane as it was at another commit, built from git into a virtual environment of its own."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

RELEASE = "276552b"  # 0.1.0
ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".commits_cache"


def build(commit):
    """The folder with the commit's files and its `.venv`. It is built once."""
    named = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}")
    if named.returncode:
        sys.exit(f"This clone has no commit {commit}. If it is shallow, `git fetch --unshallow`.")
    digest = named.stdout.decode().strip()
    folder = CACHE / digest
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (built := folder / ".venv/built").exists():
            print(f"Building {commit} in {folder}", file=sys.stderr)
            _install(digest, folder)
            built.touch()
    return folder


def _install(digest, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    subprocess.run(["tar", "-xC", folder], input=_git("archive", digest).stdout, check=True)
    uv = shutil.which("uv") or Path(sys.executable).with_name("uv")
    for arguments in (
        ["venv", "--python", sys.executable, ".venv"],
        ["pip", "install", "--python", ".venv/bin/python", "--compile-bytecode", "."],
    ):
        subprocess.run([uv, "--quiet", *arguments], cwd=folder, check=True)


def command_of(commit):
    """Its `keylane` command. It is isolated, so that PYTHONPATH cannot swap in other code."""
    return (os.fspath(build(commit) / ".venv/bin/python"), "-I", "-m", "keylane")


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE)

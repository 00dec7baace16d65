import shutil
import subprocess
from pathlib import Path

import pytest

from keylane.local.files import cache_folder
from keylane.local.programs import _from_conda_forge

FROM_CONDA_FORGE = {"helm": ("kubernetes-helm", 4), "docker-compose": ("docker-compose", 5)}
FROM_DEBIAN = {"prometheus": "prometheus", "promtool": "prometheus", "systemd-analyze": "systemd"}


def find(name):
    if found := shutil.which(name):
        return found
    assert name in FROM_CONDA_FORGE, f"{name} is missing: apt-get install {FROM_DEBIAN[name]}"
    return _from_conda_forge(*FROM_CONDA_FORGE[name], cache_folder()) / "bin" / name


@pytest.fixture(scope="session")
def program():
    return find


@pytest.fixture(scope="session")
def run():
    """Runs a program in the root of the repository."""

    def run(name, *arguments, fails=False, **options):
        root = Path(__file__).parents[2]
        done = subprocess.run(
            [find(name), *arguments], cwd=root, capture_output=True, text=True, **options
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done

    return run

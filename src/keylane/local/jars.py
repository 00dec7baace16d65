"""Kafka's jars: fetched by coordinates into the cache, and checked against pinned sums."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from keylane.errors import KeylaneError, Unreachable
from keylane.local.files import cache_folder, cache_lock

MIRROR_VARIABLE = "KEYLANE_MAVEN_MIRROR"
PARALLEL_DOWNLOADS = 8


class Jar(NamedTuple):
    sha256: str
    coordinates: str

    @property
    def name(self) -> str:
        _, artifact, version = self.coordinates.split(":")
        return f"{artifact}-{version}.jar"

    def url(self, repository: str) -> str:
        group, artifact, version = self.coordinates.split(":")
        return "/".join([repository.rstrip("/"), *group.split("."), artifact, version, self.name])

    def is_in(self, folder: Path) -> bool:
        path = folder / self.name
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256


def kafka_jars() -> list[Path]:
    pins = files("keylane.local").joinpath("kafka-jars.txt").read_text()
    return fetch([Jar(*line.split()) for line in pins.splitlines()], cache_folder() / "jars")


def fetch(jars: Sequence[Jar], folder: Path) -> list[Path]:
    """The jars' paths in `folder`. One that is missing or damaged is downloaded."""
    if not all(jar.is_in(folder) for jar in jars):
        with cache_lock(folder):
            # Another process may have done the work while this one waited for the lock.
            if missing := [jar for jar in jars if not jar.is_in(folder)]:
                _download_all(missing, folder)
    return [folder / jar.name for jar in jars]


def _download_all(jars: Sequence[Jar], folder: Path) -> None:
    from jgo.constants import MAVEN_CENTRAL_URL

    repository = os.environ.get(MIRROR_VARIABLE) or MAVEN_CENTRAL_URL
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        downloads = pool.map(lambda jar: _download(jar, repository, folder), jars)
        for _ in track(downloads, "Downloading Kafka", len(jars), console=Console(stderr=True)):
            pass


def _download(jar: Jar, repository: str, folder: Path) -> None:
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry

    retry = Retry(total=3, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504))
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=retry))
            response = session.get(jar.url(repository), timeout=(10, 60))
            response.raise_for_status()
    except requests.RequestException as error:
        # The error's own text holds the URL, and a mirror's URL may hold a password.
        answer = error.response
        cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
        raise Unreachable(
            f"Cannot download {jar.coordinates} ({cause}). "
            f"Check the network, or set {MIRROR_VARIABLE} to the URL of a Maven repository."
        ) from None
    if hashlib.sha256(response.content).hexdigest() != jar.sha256:
        raise KeylaneError(
            f"The download of {jar.coordinates} does not have its pinned SHA-256, so it was "
            f"discarded. Set {MIRROR_VARIABLE} to a Maven repository that you trust."
        )
    (folder / jar.name).write_bytes(response.content)

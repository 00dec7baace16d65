"""Artifacts' bytes in S3. The endpoint and credentials come from the usual `AWS_*` variables."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from keylane.errors import Unreachable, UsageError
from keylane.runs.blobs import ArtifactError

_PART = 5 << 20  # the least that S3 allows
_MOST_PARTS = 10_000


class Bucket:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        try:
            self._store = S3Store.from_url(
                self._url,
                # Plain HTTP is used only if AWS_ENDPOINT_URL itself says http://.
                client_options={"timeout": timedelta(minutes=2), "allow_http": True},
                # Callers wait out an outage, and can stop meanwhile. This only rides out a blip.
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=15)},
            )
        except (BaseError, ValueError) as error:
            raise UsageError(f"KEYLANE_ARTIFACTS: {_first_line(error)}") from None

    def write(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        if size <= _PART:
            with self._reaching(key):
                self._store.put(key, b"".join(chunks), use_multipart=False)
            return
        faults: list[ArtifactError] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from chunks
            except ArtifactError as fault:
                faults.append(fault)  # obstore would pass it on as an error of its own
                raise

        part = max(_PART, size // _MOST_PARTS + 1)
        try:
            with self._reaching(key):
                self._store.put(key, watched(), chunk_size=part, max_concurrency=2)
        finally:
            if faults:
                raise faults[0] from None

    def read(self, key: str) -> Iterator[bytes]:
        # A request for each piece, so that a slow reader runs into no timeout.
        with self._reaching(key):
            size = self._store.head(key)["size"]
            for start in range(0, size, _PART):
                yield bytes(self._store.get_range(key, start=start, end=min(start + _PART, size)))

    def delete_under(self, prefix: str) -> None:
        with self._reaching(prefix):
            for page in self._store.list(prefix):
                self._store.delete([item["path"] for item in page])

    def locate(self, key: str) -> str:
        return f"{self._url}/{key}"

    @contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ArtifactError(
                f"the artifact {self.locate(key)} is missing, or its bucket is"
            ) from None
        except (PermissionDeniedError, UnauthenticatedError):
            raise Unreachable(
                f"{self._url} refused access. Check the AWS_* variables and the bucket's policy."
            ) from None
        except (BaseError, OSError) as error:
            raise Unreachable(f"cannot reach {self._url}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]

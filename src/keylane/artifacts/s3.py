"""Artifacts' bytes in S3. The endpoint and credentials come from the usual `AWS_*` variables."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from keylane.artifacts.folder import ArtifactError, StoreRefused
from keylane.errors import Unreachable, UsageError

_PART = 5 << 20  # the least that S3 allows
_MAX_PARTS = 10_000

# obstore gives most of S3's answers only as text.
_STATUS = re.compile(r"(?:status code:|with status) (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_PASSING = re.compile("RequestTimeout|OperationAborted|SlowDown")
_WRONG_REGION = re.compile(
    "redirect without LOCATION|PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocation"
)
_ACCESS = "Check the AWS_* variables and the bucket's policy."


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

    def check(self, prefix: str) -> None:
        # Unlike the answer about one key, the answer to a listing says what is wrong.
        with self._reaching(prefix):
            self._store.list_with_delimiter(prefix)

    def exists(self, key: str) -> bool:
        with self._reaching(key), suppress(FileNotFoundError):
            self._store.head(key)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._reaching(key), suppress(FileNotFoundError):
            self._store.delete(key)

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

        part = max(_PART, size // _MAX_PARTS + 1)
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

    def delete_folders(self, parent: str, folders: set[str]) -> None:
        # S3 lists keys in order, so one listing of their stretch spares a request for each.
        end = max(f"{folder}0" for folder in folders)  # "0" is the character after "/"
        with self._reaching(parent):
            for page in self._store.list(parent, offset=min(folders), chunk_size=1000):
                keys = [item["path"] for item in page]
                if found := [key for key in keys if key.rpartition("/")[0] in folders]:
                    self._store.delete(found)
                if keys[-1] >= end:
                    return

    def locate(self, key: str) -> str:
        return f"{self._url}/{key}"

    @contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            if refusal := _refusal(error):
                raise StoreRefused(f"{self._url} {refusal}") from None
            if isinstance(error, FileNotFoundError):
                raise ArtifactError(
                    f"the artifact {self.locate(key)} is missing, or its bucket is"
                ) from None
            raise Unreachable(f"cannot reach {self._url}: {_first_line(error)}") from None


def _refusal(error: Exception) -> str | None:
    """What is wrong, if waiting alone will not put it right."""
    text = str(error)
    status = int(found[1]) if (found := _STATUS.search(text)) else 0
    code = f" ({found[1]})" if (found := _CODE.search(text)) else ""
    if "NoSuchBucket" in code:
        return "does not exist. Create the bucket, or correct its name."
    if _WRONG_REGION.search(text):
        return "is in another region. Set AWS_REGION to the bucket's."
    if isinstance(error, PermissionDeniedError | UnauthenticatedError) or status in (401, 403):
        return f"refused access{code}. {_ACCESS}"
    if "InvalidCertificate" in text:
        return "has a certificate that is not trusted. Check AWS_ENDPOINT_URL and SSL_CERT_FILE."
    if isinstance(error, FileNotFoundError) or status in (408, 409, 429) or _PASSING.search(code):
        return None
    return f"answered {status}{code}. {_ACCESS}" if 300 <= status < 500 else None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]

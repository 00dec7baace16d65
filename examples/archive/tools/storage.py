"""A library folder, and a device that, like a tape, takes each write in its next free slot."""

import hashlib
import json
import os
from pathlib import Path

from keylane import Happened, NotHappened, PermanentError, TransientError, progress, tool


@tool(idempotent=True)
def copy_file(source: str, library: str) -> dict:
    """Copy a file into the library. Its content names the copy, so twice is the same as once."""
    if not Path(source).is_file():
        raise PermanentError(f"{source} is not a file")
    digest = _sha256(source)
    target = Path(library, digest[:16] + Path(source).suffix)
    _copy(source, target, "bytes copied")
    return {"path": str(target), "sha256": digest}


def find_slot(device: str, context: dict) -> Happened | NotHappened | None:
    if not Path(device).is_dir():
        return None  # unplugged, so nobody can tell
    for label in Path(device).glob("*/label.json"):
        if json.loads(label.read_text())["operation_id"] == context["operation_id"]:
            return Happened(str(label.parent))
    return NotHappened()


def is_labelled(slot: str, context: dict) -> bool:
    return Path(slot, "label.json").exists()


@tool(reconcile=find_slot, verify=is_labelled)
def write_to_device(source: str, device: str, title: str, context: dict) -> str:
    """Write a file to the device's next slot. Doing that twice would use two slots."""
    if not Path(device).is_dir():
        raise TransientError(f"{device} is not mounted")
    draft = Path(device, ".draft", context["operation_id"])
    _copy(source, draft / "data", "bytes written")
    label = {"title": title, "operation_id": context["operation_id"]}
    (draft / "label.json").write_text(json.dumps(label))
    used = len(list(Path(device).glob("slot-*")))
    return str(draft.rename(Path(device, f"slot-{used + 1:04}")))


@tool(read_only=True)
def read_back(slot: str) -> str:
    """The SHA-256 of what a slot holds."""
    return _sha256(Path(slot, "data"))


def _sha256(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _copy(source: str, target: Path, milestone: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.partial")
    with open(source, "rb") as reader, partial.open("wb") as writer:
        while chunk := reader.read(1 << 20):
            writer.write(chunk)
            progress(milestone, writer.tell())
        writer.flush()
        os.fsync(writer.fileno())
    partial.replace(target)

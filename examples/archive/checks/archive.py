import filecmp
from pathlib import Path


def is_on_device(output: dict, context: dict) -> bool:
    """The original is on the device or, if the owner said no, in the library."""
    kept = Path(output["slot"], "data") if output["slot"] else output["copy"]
    return filecmp.cmp(context["payload"]["path"], kept, shallow=False)

"""`python -m keylane.local.conda SPEC PREFIX` installs a package of conda-forge's."""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rattler import Gateway, VirtualPackage, install, solve


async def _install(spec: str, prefix: Path, downloads: Path) -> None:
    records = await solve(
        ["conda-forge"],
        [spec],
        gateway=Gateway(cache_dir=downloads / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=downloads / "packages")


def main(spec: str, prefix: Path) -> None:
    with TemporaryDirectory(dir=prefix.parent) as downloads:
        try:
            asyncio.run(_install(spec, prefix, Path(downloads)))
        except Exception as error:  # rattler's errors have no base class of their own
            sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

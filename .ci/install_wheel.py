"""install_wheel.py WHEEL VENV installs the wheel with only the dependencies that it declares.

Those that the running Python has are linked into VENV, which saves unpacking a gigabyte of torch and TVM again.
"""

import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterable
from importlib.metadata import Distribution, PathDistribution, distribution
from pathlib import Path

from packaging.requirements import Requirement


def dependencies(package: Distribution, extras: Iterable[str], found: dict[str, Distribution]) -> None:
    """Adds to `found` all that `package` needs, directly or not."""
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            needed = distribution(requirement.name)
            if needed.name not in found or requirement.extras:
                found[needed.name] = needed
                dependencies(needed, requirement.extras, found)


def main(wheel: Path, venv: Path) -> None:
    (metadata,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    found: dict[str, Distribution] = {}
    dependencies(PathDistribution(metadata), (), found)
    found.pop("setuptools", None)  # a new environment may have its own, and otherwise pip fetches it
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))
    for package in found.values():
        for name in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(str(package.locate_file(name)))
    subprocess.run([venv / "bin/pip", "install", "-q", "--no-compile", "-c", "constraints.txt", wheel], check=True)
    if not subprocess.run([venv / "bin/python", "-I", "-c", "import transformers"], capture_output=True).returncode:
        sys.exit("transformers came with llmc's dependencies")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""The installed package: what it requires, and its wheel, so that a project can carry both."""

import base64
import hashlib
import re
import zipfile
from importlib.metadata import distribution
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
_WRITTEN_BY_THE_INSTALLER = {"RECORD", "INSTALLER", "REQUESTED", "direct_url.json"}
_FOR_DEVELOPERS = ("dev", "benchmarks")


def requirements() -> tuple[list[str], dict[str, list[str]]]:
    """The dependencies, and those of each extra."""
    dependencies: list[str] = []
    extras: dict[str, list[str]] = {}
    for line in distribution("samestep").requires or []:
        requirement, *extra = re.split(r"""; *extra == ['"](\w+)['"]""", line)
        if not extra:
            dependencies.append(requirement)
        elif extra[0] not in _FOR_DEVELOPERS:
            extras.setdefault(extra[0], []).append(requirement)
    return dependencies, extras


def write_wheel(folder: Path) -> Path:
    """pip keeps no wheel of what it has installed, and the one that it used may be out of reach."""
    installed = distribution("samestep")
    prefix = f"samestep-{installed.version}"
    path = folder / f"{prefix}-py3-none-any.whl"
    folder.mkdir(parents=True)
    record = [f"{prefix}.dist-info/RECORD,,"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for file in installed.files or []:
            is_from_the_wheel = file.parts[0] in ("samestep", f"{prefix}.dist-info")
            if not is_from_the_wheel or file.suffix == ".pyc":
                continue
            if file.name in _WRITTEN_BY_THE_INSTALLER:
                continue
            content = file.read_binary()
            wheel.writestr(str(file), content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            record.append(f"{file},sha256={digest.decode()},{len(content)}")
        wheel.writestr(f"{prefix}.dist-info/RECORD", "\n".join(record) + "\n")
    return path

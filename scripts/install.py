"""Make the project's .venv, and install the dependencies and the named extras into it.

    python3 scripts/install.py [EXTRA or one PACKAGE of an extra ...]
    PYTHON scripts/install.py --is-ready      whether that interpreter can do without .venv
    python3 scripts/install.py --list [EXTRA ...]      print the requirements, and install nothing

It installs nowhere else, needs only the standard library, and does nothing when up to date.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
# What every run imports. The other dependencies serve one task, file format or logger.
ESSENTIAL = ("torch", "numpy", "safetensors", "jsonargparse", "tqdm", "yaml")


def is_ready() -> bool:
    if Path(sys.prefix).resolve() == VENV.resolve():
        return False  # .venv is ours to keep up to date
    for_shipped_tasks = () if os.environ.get("ENTRY") else ("pandas",)
    missing = [n for n in (*ESSENTIAL, *for_shipped_tasks) if not importlib.util.find_spec(n)]
    if missing and "torch" not in missing:  # its owner may be counting on that torch
        command = shlex.join([sys.executable, "-m", "pip", "install", str(ROOT)])
        print(
            f"Notice: {sys.executable} lacks {', '.join(missing)}, so this run uses {VENV} and "
            f"the torch in there. To use its own torch, run: {command}",
            file=sys.stderr,
        )
    return not missing


def _imported_as(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].replace("-", "_")


def requirements_for(name: str, extras: dict[str, list[str]]) -> list[str]:
    if name in extras:
        return extras[name]
    for requirements in extras.values():
        if found := [each for each in requirements if _imported_as(each) == name]:
            return found
    sys.exit(f"Error: {name} is neither an extra nor in one. The extras are: {', '.join(extras)}.")


def wanted_for(names: list[str]) -> dict[str, list[str]]:
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = {name: requirements_for(name, project["optional-dependencies"]) for name in names}
    return {"base": project["dependencies"], **extras}


def install(names: list[str]) -> None:
    settings, constraints = ROOT / "pyproject.toml", ROOT / "constraints.txt"
    wanted = wanted_for(names)
    version = hashlib.sha256(settings.read_bytes() + constraints.read_bytes()).hexdigest()
    VENV.mkdir(exist_ok=True)
    with (VENV / ".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # two runs may start at once
        stamps = {name: VENV / f".installed-{name}" for name in wanted}
        missing = [
            n for n, stamp in stamps.items() if not stamp.exists() or stamp.read_text() != version
        ]
        if not missing:
            return
        print(f"Installing into {VENV}: {', '.join(missing)}. This happens once.", file=sys.stderr)
        if not (VENV / "bin" / "pip").exists():
            subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
        packages = [package for name in missing for package in wanted[name]]
        pip = [str(VENV / "bin" / "python"), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "-c", str(constraints), *packages], check=True, stdout=sys.stderr)
        for name in missing:
            stamps[name].write_text(version)


if __name__ == "__main__":
    if sys.argv[1:] == ["--is-ready"]:
        sys.exit(not is_ready())
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Error: samestep needs Python 3.11 or later. Set PYTHON to one.")
    if sys.argv[1:2] == ["--list"]:
        print("\n".join(line for lines in wanted_for(sys.argv[2:]).values() for line in lines))
        sys.exit()
    try:
        install(sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit(f"Error: setting up {VENV} failed, for the reason above. Run this again to retry.")

"""Make the project's .venv, and install the dependencies and the named extras into it.

    python3 scripts/install.py [EXTRA or one PACKAGE of an extra ...]
    PYTHON scripts/install.py --is-ready [EXTRA ...]      whether PYTHON can do without .venv
    python3 scripts/install.py --list [EXTRA ...]      print the requirements, and install nothing

It installs nowhere else, needs only the standard library, and does nothing when up to date.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
CONSTRAINTS = ROOT / "constraints.txt"  # A project from `samestep new` has none.
# What every run imports. The other dependencies serve one task, file format or logger.
ESSENTIAL = ("torch", "numpy", "safetensors", "jsonargparse", "tqdm", "yaml")


def is_ready(extras: list[str]) -> bool:
    if Path(sys.prefix).resolve() == VENV.resolve():
        return False  # .venv is ours to keep up to date
    if not CONSTRAINTS.exists():
        return _has_all_of_a_new_project(extras)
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


def _has_all_of_a_new_project(extras: list[str]) -> bool:
    """Every package that its pyproject.toml lists, and samestep in the version that it carries."""
    missing = []
    for requirement in (each for listed in wanted_for(extras).values() for each in listed):
        try:
            version = importlib.metadata.version(_imported_as(requirement))
        except importlib.metadata.PackageNotFoundError:
            version = None
        if not version or (requirement.endswith(".whl") and f"-{version}-" not in requirement):
            missing.append(requirement)
    if missing and importlib.util.find_spec("torch") and not VENV.exists():
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        print(
            f"Notice: {sys.executable} lacks some packages, so this project gets {VENV}, with a "
            f"torch of its own. To do without that, delete it and run: {command}",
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

    settings = (ROOT / "pyproject.toml").read_text("utf-8")
    project = tomllib.loads(settings.replace("{root:uri}", ROOT.as_uri()))["project"]
    extras = {name: requirements_for(name, project["optional-dependencies"]) for name in names}
    return {"base": project["dependencies"], **extras}


def install(names: list[str]) -> None:
    wanted = wanted_for(names)
    files = filter(Path.exists, (ROOT / "pyproject.toml", CONSTRAINTS))
    version = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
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
        if CONSTRAINTS.exists():
            pip += ["-c", str(CONSTRAINTS)]
        subprocess.run([*pip, *packages], check=True, stdout=sys.stderr)
        for name in missing:
            stamps[name].write_text(version)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Error: samestep needs Python 3.11 or later. Set PYTHON to one.")
    if sys.argv[1:2] == ["--is-ready"]:
        sys.exit(not is_ready(sys.argv[2:]))
    if sys.argv[1:2] == ["--list"]:
        print("\n".join(line for lines in wanted_for(sys.argv[2:]).values() for line in lines))
        sys.exit()
    try:
        install(sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit(f"Error: setting up {VENV} failed, for the reason above. Run this again to retry.")

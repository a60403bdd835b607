"""Make the project's .venv, and install the dependencies and the named extras into it.

    python3 scripts/install.py [EXTRA ...]

It installs nowhere else, needs only the standard library, and does nothing when up to date.
"""

import fcntl
import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
ESSENTIAL = ("torch", "numpy", "pandas", "safetensors", "jsonargparse", "tqdm")


def install(extras: list[str]) -> None:
    import tomllib

    settings, constraints = ROOT / "pyproject.toml", ROOT / "constraints.txt"
    project = tomllib.loads(settings.read_text("utf-8"))["project"]
    wanted = {"base": project["dependencies"]}
    wanted.update({extra: project["optional-dependencies"][extra] for extra in extras})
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
        is_own = Path(sys.prefix).resolve() == VENV.resolve()
        sys.exit(is_own or not all(map(importlib.util.find_spec, ESSENTIAL)))
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Error: samestep needs Python 3.11 or later. Set PYTHON to one.")
    try:
        install(sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit(f"Error: setting up {VENV} failed, for the reason above. Run this again to retry.")

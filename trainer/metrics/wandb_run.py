"""Start a wandb run. wandb's own settings say where it goes, and whether anywhere."""

import inspect
import shlex
from pathlib import Path
from typing import Any

from ..messages import notice, notify, warn


def start_run(folder: Path, location: object, run_id: str, settings: dict[str, Any]) -> Any:
    """It never asks for a login: without one, the run is offline.

    `location` is where the files of `folder` outlast the launch.
    """
    import wandb

    # From the environment, `wandb offline` and the like, or a sweep's agent.
    chosen: Any = wandb.setup().settings
    options: dict[str, Any] = {
        "name": settings["run_name"] or chosen.run_name or folder.resolve().name,
        "group": settings["run_group"],
        "tags": settings["run_tags"] or None,
    }
    if not chosen.sweep_id:
        options["project"] = settings["wandb_project"] or chosen.project or "samestep"
        options["id"] = chosen.run_id or run_id
    elif settings["wandb_project"] not in (None, chosen.project):
        notice("--wandb_project has no effect, as a sweep's runs go to its own project.")
    if chosen.mode not in ("offline", "dryrun", "disabled"):
        if _is_logged_in(chosen):
            options["resume"] = chosen.resume or "allow"
        else:
            options["mode"] = "offline"
    run = wandb.init(dir=folder, settings=wandb.Settings(silent=True, console="off"), **options)

    if chosen.mode == "disabled":
        notify("wandb is disabled. To log to it: wandb enabled, or unset WANDB_MODE.")
    elif run.offline:
        is_mirror = location != folder
        files = shlex.quote("wandb" if is_mirror else str(folder / "wandb"))
        fetch = f", first fetch {location}/wandb" if is_mirror else ""
        login = "wandb login && " if "mode" in options else ""
        notify(f"wandb is offline. To upload{fetch}: {login}wandb sync {files}/offline-run-*")
    elif run.url:
        notify(f"wandb: {run.url}")
    return run


def record_settings(run: Any, settings: dict[str, Any], is_borrowed: bool) -> None:
    """What a sweep or the caller has put in the run's config stays as it is."""
    theirs = dict(run.config) if is_borrowed or run.sweep_id else {}
    for name, value in theirs.items():
        if name in settings and isinstance(value, int | float) and value != settings[name]:
            warn(
                f"wandb's config has {name} {value}, but this run uses {settings[name]}. "
                "Pass a sweep's values on, as flags or in the trainer's config."
            )
    ours = {name: value for name, value in settings.items() if name not in theirs}
    run.config.update(ours, allow_val_change=True)


def _is_logged_in(chosen: Any) -> bool:
    import wandb

    if "prompt" in inspect.signature(wandb.login).parameters:
        return wandb.login(prompt=False, verify=False)
    # An older login() would prompt.
    older_api: Any = wandb.api
    return bool(chosen.api_key or chosen.identity_token_file or older_api.api_key)

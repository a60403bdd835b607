import os
import subprocess
import sys
import tempfile

import pytest

VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CORE_ERROR_REPORTING="false",  # wandb 0.18 has a switch for each of its processes
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    CUDA_VISIBLE_DEVICES="",  # only tests marked gpu see one, through the fixture below
    DS_ACCELERATOR="cpu",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/samestep-inductor")

if sys.platform == "linux":
    # Or a woken gloo thread preempts the one whose lock it needs, and spins: 3 ms a collective.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

from hypothesis import settings  # noqa: E402

from tiers import SLOW, SWEEP  # noqa: E402
from trainer.metrics.loggers import LOGGERS  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, parts in (("slow", SLOW + SWEEP), ("sweep", SWEEP)):
            if any(part in item.nodeid for part in parts):
                item.add_marker(marker)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "hf-cache"))
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "wandb-data"))


@pytest.fixture(autouse=True)
def with_every_logger():
    """Helpers that are written for a rank of their own remove some."""
    before = dict(LOGGERS)
    yield
    LOGGERS.update(before)


@pytest.fixture(scope="session")
def has_gpu():
    probe = "import torch, sys; sys.exit(not torch.cuda.is_available())"
    return not subprocess.run([sys.executable, "-c", probe], env=_with_gpus()).returncode


@pytest.fixture
def gpu_environment(has_gpu):
    if not has_gpu:
        pytest.skip("needs a GPU")
    return _with_gpus()


def _with_gpus():
    hidden = ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    if VISIBLE_GPUS is not None:
        environment["CUDA_VISIBLE_DEVICES"] = VISIBLE_GPUS
    return environment

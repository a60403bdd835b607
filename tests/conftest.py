import os
import sys
import tempfile

import pytest

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CORE_ERROR_REPORTING="false",  # wandb 0.18 has a switch for each of its processes
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
if int(os.environ.get("SAMESTEP_TEST_GPUS", 0)):  # scripts/test.sh counts them for -m gpu
    os.environ.update(
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # or the ranks could not be forked
        NVIDIA_TF32_OVERRIDE="0",  # cuDNN's default would be too coarse for the tolerances
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
    )
else:
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/samestep-inductor")

if sys.platform == "linux":
    # Or a woken gloo thread preempts the one whose lock it needs, and spins: 3 ms a collective.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

from hypothesis import settings  # noqa: E402

from trainer.metrics.loggers import LOGGERS  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_report_header():
    gpus = int(os.environ.get("SAMESTEP_TEST_GPUS", 0))
    return f"device: {gpus} GPUs" if gpus else "device: the CPU, so this says nothing about a GPU"


def pytest_runtest_logreport(report):
    """On a GPU a failure is shown at once, in case the machine goes before the run ends."""
    is_reporter = "SAMESTEP_TEST_GPUS" in os.environ and "PYTEST_XDIST_WORKER" not in os.environ
    if report.failed and is_reporter:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext[-3000:]}", flush=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every `sweep` test is also `slow`."""
    for item in items:
        if item.get_closest_marker("sweep"):
            item.add_marker("slow")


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
def s3_server(tmp_path_factory):
    from s3_server import INSTALL, WEED, S3Server

    if not WEED:
        pytest.skip(f"needs SeaweedFS: {INSTALL}")
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    from bucket import Bucket

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return Bucket(s3_server)

"""No Docker engine is assumed, so these check what the image's files rely on."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import ROOT, shell

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.mark.quick
def test_the_first_layers_files_are_enough_to_list_the_requirements():
    for source, folder in re.findall(r"^COPY (\S+) (\S+)$", DOCKERFILE.partition("RUN")[0], re.M):
        Path(folder).mkdir(exist_ok=True)
        shutil.copy(ROOT / source, folder)
    for_vs_code = json.loads((ROOT / ".devcontainer/devcontainer.json").read_text())["build"]
    for extras in (re.findall(r'ARG EXTRAS="(.*)"', DOCKERFILE)[0], for_vs_code["args"]["EXTRAS"]):
        listed = shell(sys.executable, "scripts/install.py", "--list", *extras.split()).ok().output
        assert {"torch", "deepspeed", "s3fs"} <= set(re.findall(r"^\w+", listed, re.M))
    assert not Path(".venv").exists()


@pytest.mark.quick
def test_the_base_image_has_the_torch_that_is_tested():
    version = re.findall(r"pytorch/pytorch:([\d.]+)-", DOCKERFILE)[0]
    assert f"torch=={version}" in (ROOT / "constraints.txt").read_text().split()

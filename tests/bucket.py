"""A folder of one test's own on a real S3 server, and ranks that have no disk in common."""

import hashlib
import itertools
import json
import os
import secrets
import shutil
from pathlib import Path

from harness import Job
from toy import Toy, call
from trainer.store import client, lease

_machines = itertools.count()


class Bucket:
    def __init__(self, server):
        self.server, self.client, self.prefix = server, server.client(), secrets.token_hex(4)
        self.url = f"s3://bucket/{self.prefix}"

    def names(self, start=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="bucket", Prefix=f"{self.prefix}/{start}"
        )
        keys = [each["Key"] for page in pages for each in page.get("Contents", [])]
        return [key.removeprefix(f"{self.prefix}/") for key in keys if not key.endswith("/")]

    def read(self, key):
        return self.client.get_object(Bucket="bucket", Key=f"{self.prefix}/{key}")["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket="bucket", Key=f"{self.prefix}/{key}", Body=content)

    def copy(self, folder="copy"):
        """As `aws s3 cp --recursive` would."""
        shutil.rmtree(folder, ignore_errors=True)
        for key in self.names():
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(self.read(key))
        return Path(folder)

    def steps(self):
        return [int(k[17:25]) for k in self.names("checkpoints/step-") if "manifest" in k]

    def assert_tidy(self):
        """Each checkpoint is what its manifest says, and nothing else is left."""
        listed = set()
        for step in self.steps():
            folder = f"checkpoints/step-{step:08d}"
            listed.add(f"{folder}/manifest.json")
            for name, file in json.loads(self.read(f"{folder}/manifest.json"))["files"].items():
                assert hashlib.sha256(self.read(f"{folder}/{name}")).hexdigest() == file["sha256"]
                listed.add(f"{folder}/{name}")
        given_up = {key for key in self.names(".lease/") if self.read(key) == b"null"}
        assert {*self.names("checkpoints/"), *self.names(".")} - given_up == listed


def on_own_machine(function, *args, **kwargs):
    lease.SECONDS_TO_RENEW, lease.SECONDS_TO_EXPIRE, client.FIRST_CONTACT_SECONDS = 0.3, 3, 1
    client.SHORTEST_STALL_SECONDS = 5
    os.makedirs(machine := os.path.dirname(os.environ["SAMESTEP_CACHE"]), exist_ok=True)
    os.chdir(machine)
    return function(*args, **kwargs)


def machines(ranks_on_each=1, **environment):
    """New ones, for one launch."""
    launch = Path(f"machine-{next(_machines)}").resolve()
    return lambda rank: {"SAMESTEP_CACHE": f"{launch}-{rank // ranks_on_each}/cache", **environment}


def start(backend, ranks, url, task=Toy, method="fit", on=None, run=call, **settings):
    settings = dict(output_dir=url, rank_environment=on or machines(), **settings)
    return Job(ranks, on_own_machine, run, method, backend, task, **settings)


def launch(*args, **settings):
    return start(*args, **settings).wait()

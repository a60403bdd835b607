"""A real S3 server, SeaweedFS, on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

INSTALL = "micromamba create -y -p ./.venv/seaweedfs -c conda-forge seaweedfs"
_INSTALLED = Path(__file__).resolve().parent.parent / ".venv/seaweedfs/bin"
WEED = shutil.which("weed") or shutil.which("weed", path=_INSTALLED)
KEY, SECRET = "made-up-key", "made-up-secret"
RENEWED_KEY = "made-up-again"


class S3Server:
    """It has one bucket, `bucket`, and keeps its objects when it is killed and started again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        services = [
            f"{s}.port{g}" for s in ("master", "volume", "filer", "s3") for g in ("", ".grpc")
        ]
        with ExitStack() as probes:
            sockets = [
                probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in services
            ]
            self.ports = {
                k: each.getsockname()[1] for k, each in zip(services, sockets, strict=True)
            }
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self) -> "S3Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        keys = [{"accessKey": key, "secretKey": SECRET} for key in (KEY, RENEWED_KEY)]
        user = {"name": "test", "credentials": keys, "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = [f"-{name}={port}" for name, port in self.ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
        flags += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.max=100"]
        flags += ["-master.volumeSizeLimitMB=1024", "-master.electionTimeout=500ms"]
        flags += ["-master.raftHashicorp"]
        with (self.folder / "weed.log").open("a") as log:
            self.process = subprocess.Popen(
                [str(WEED), "server", *flags], cwd=self.folder, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 90
        while not self._takes_a_write():
            if time.monotonic() > deadline or self.process.poll() is not None:
                self.kill()
                raise RuntimeError((self.folder / "weed.log").read_text()[-3000:])
            time.sleep(0.2)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def client(self) -> Any:
        """botocore's own, which shares no code with the library's way in."""
        from botocore.config import Config
        from botocore.session import Session

        return Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def _takes_a_write(self) -> bool:
        from botocore.exceptions import BotoCoreError, ClientError

        with suppress(OSError, BotoCoreError, ClientError):
            socket.create_connection(("127.0.0.1", self.ports["s3.port"])).close()
            client = self.client()
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="bucket")
            client.put_object(Bucket="bucket", Key="ready", Body=bytes(2**16))
            return True
        return False

"""What a real cloud does to a long job, played by a gateway before a real S3 server."""

import itertools
import os
from pathlib import Path

import pytest

from bucket import launch, machines
from harness import difference, on_ranks
from s3_gateway import RESET, Gateway
from s3_server import KEY, RENEWED_KEY, SECRET
from toy import Toy, plain_loop
from trainer.store import s3
from trainer.store.path import locate
from trainer.store.session import store_session

pytestmark = pytest.mark.slow
IN_ORDER = dict(sampler="sequential", max_epochs=2)


def through(gateway, **environment):
    return machines(AWS_ENDPOINT_URL=gateway.endpoint, AWS_MAX_ATTEMPTS="1", **environment)


def test_a_policy_that_is_limited_to_the_runs_prefix_is_enough(bucket):
    def policy(request):
        name = request.key or request.query.get("prefix", "")
        if not name.startswith(f"{bucket.prefix}/") or "uploads" in request.query:
            return "AccessDenied"
        is_read = request.key and request.command in ("GET", "HEAD")
        # Without the right to list the whole bucket, S3 does not admit that a key is missing.
        if is_read and name.removeprefix(f"{bucket.prefix}/") not in bucket.names():
            return "AccessDenied"
        return None

    with Gateway(bucket.server, policy) as gateway:
        launch("cpu", 1, bucket.url, on=through(gateway), stop_at_step=3, **IN_ORDER).ok()
        launch("cpu", 1, bucket.url, on=through(gateway)).ok()
        launch("cpu", 1, "scores", Toy, "evaluate", through(gateway), init_from=bucket.url).ok()
        launch("cpu", 1, f"{bucket.url}-other", on=through(gateway)).refused("was refused")
    assert difference(bucket.copy(), plain_loop()[0]) < 1e-5


def there_and_back(url):
    Path("sent").write_bytes(os.urandom(9 * s3.PART_BYTES + 5))
    with store_session(timeout=0.2):
        locate(url).files()
        locate(url).upload(Path("sent"))
        locate(url).download(Path("received"))
    return Path("sent").read_bytes() == Path("received").read_bytes()


def test_a_transfer_outlasts_any_number_of_resets_while_it_makes_progress(bucket):
    seen = set()

    def resets_each_part_once(request):
        part = request.query.get("partNumber") or request.headers["Range"]
        if part and part not in seen:
            seen.add(part)
            return RESET
        return None

    with Gateway(bucket.server, resets_each_part_once) as gateway:
        url = f"{bucket.url}/large"
        assert on_ranks(1, there_and_back, url, rank_environment=through(gateway)).ok().results[0]
    assert len(seen) == 20


def write_credentials(key):
    lines = ["[default]", f"aws_access_key_id = {key}", f"aws_secret_access_key = {SECRET}"]
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text("\n".join(lines))


class RenewsCredentials(Toy):
    def training_step(self, model, batch):
        if self.step == 6:
            write_credentials(RENEWED_KEY)
        return super().training_step(model, batch)


def test_credentials_that_are_renewed_on_the_disk_are_read_again(bucket, monkeypatch):
    path = Path("credentials").resolve()
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    write_credentials(KEY)
    denials = itertools.count()

    def expiry(request):
        if RENEWED_KEY in path.read_text() and KEY in request.headers["Authorization"]:
            next(denials)
            return "ExpiredToken"
        return None

    with Gateway(bucket.server, expiry) as gateway:
        launch("cpu", 1, bucket.url, RenewsCredentials, on=through(gateway), **IN_ORDER).ok()
    assert next(denials) and difference(bucket.copy(), plain_loop()[0]) < 1e-5


def test_ranks_without_a_common_disk_fetch_each_byte_once(bucket):
    settings = dict(width=200, optimizer="adamw", learning_rate=1e-3, max_steps=2)
    launch("ddp", 2, bucket.url, **settings).ok()
    for name in ("checkpoints/step-00000002", "model.safetensors"):
        size = sum(len(bucket.read(key)) for key in bucket.names(name))
        with Gateway(bucket.server) as gateway:
            source = dict(init_from=f"{bucket.url}/{name}", width=200)
            launch("fsdp", 3, f"{bucket.url}/e", Toy, "evaluate", through(gateway), **source).ok()
        assert 0.9 * size < gateway.sent < 1.3 * size


class FailsOnItsSecondRank(Toy):
    def training_step(self, model, batch):
        if self.step == 2 and self.world.rank == 1:
            (self.output_dir / ".bad_batch").write_text("evidence")
            raise ZeroDivisionError
        return super().training_step(model, batch)


@pytest.mark.parametrize("ranks_on_each", [1, 2])
def test_what_a_failing_rank_has_written_reaches_the_store(bucket, ranks_on_each):
    outcome = launch("ddp", 2, bucket.url, FailsOnItsSecondRank, on=machines(ranks_on_each))
    assert "ZeroDivisionError" in outcome.outputs[1] and bucket.read(".bad_batch") == b"evidence"

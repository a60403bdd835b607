"""The requests to S3 that s3fs's own methods would make in a way that does not suit a long job."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from .client import StoreError, request

PART_BYTES = 8 * 2**20
PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000


def objects_under(url: str, retries: bool = True) -> Iterator[tuple[str, int, str]]:
    """Each object whose URL begins with `url`: the rest of its name, its size and its version.

    s3fs follows an empty listing with a HEAD on the folder's own name, which a policy that is
    limited to the folder forbids.
    """
    prefix = _address(url)["Key"]
    page_token: dict[str, str] = {}
    while True:
        arguments = {"Bucket": _address(url)["Bucket"], "Prefix": prefix, **page_token}
        page = _call(url, "list_objects_v2", arguments, retries=retries)
        for each in page.get("Contents", []):
            version = f"{each.get('ETag')} {each.get('LastModified')}"
            yield each["Key"].removeprefix(prefix), each["Size"], version
        if not page.get("IsTruncated"):
            return
        page_token = {"ContinuationToken": page["NextContinuationToken"]}


def part_bytes_for(size: int) -> int:
    return max(PART_BYTES, size // _MOST_PARTS + 1)


def upload_in_parts(source: Path, url: str, before: Callable[[], None]) -> None:
    """Each part is retried by itself. After a failure, s3fs would begin the whole file again."""
    upload = _address(url)
    upload["UploadId"] = _call(url, "create_multipart_upload", upload, before)["UploadId"]
    with source.open("rb") as file, ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
        size = file.seek(0, os.SEEK_END)
        part_bytes = part_bytes_for(size)

        def send(number: int, start: int) -> dict[str, Any]:
            body = os.pread(file.fileno(), min(part_bytes, size - start), start)
            part = {**upload, "PartNumber": number, "Body": body}
            return {"PartNumber": number, "ETag": _call(url, "upload_part", part)["ETag"]}

        starts = range(0, size, part_bytes)
        parts = list(pool.map(send, range(1, len(starts) + 1), starts))
    _call(url, "complete_multipart_upload", {**upload, "MultipartUpload": {"Parts": parts}}, before)


def abort_uploads(url: str) -> None:
    """S3 keeps the parts of a killed upload out of every listing, and charges for them."""
    bucket, key = _address(url).values()
    with suppress(StoreError):  # It takes permissions that a run can do without.
        page = _call(
            url, "list_multipart_uploads", {"Bucket": bucket, "Prefix": key}, retries=False
        )
        for each in page.get("Uploads", []):
            if f"{each['Key']}/".startswith(f"{key}/"):
                upload = {"Bucket": bucket, "Key": each["Key"], "UploadId": each["UploadId"]}
                _call(url, "abort_multipart_upload", upload, retries=False)


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _call(
    url: str,
    method: str,
    arguments: dict[str, Any],
    before: Callable[[], None] = lambda: None,
    retries: bool = True,
) -> dict[str, Any]:
    def call(filesystem: Any, _: str) -> dict[str, Any]:
        return filesystem.call_s3(method, **arguments)

    return request(url, call, retries, before)

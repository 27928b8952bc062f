"""A real moto on loopback, and its S3 as a world."""

import functools
import urllib.request
from contextlib import contextmanager

import pytest

from sandbox.worlds import ServiceWorld


@contextmanager
def moto():
    """Yield its URL."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield "http://{}:{}".format(*server.get_host_and_port())
    finally:
        server.stop()


@functools.cache
def s3_client(url):
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    config = Config(proxies={}, retries={"total_max_attempts": 1})
    return boto3.client("s3", "us-east-1", endpoint_url=url, config=config, **keys)


def s3_world(url, files):
    s3 = s3_client(url)

    def reset():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"{url}/moto-api/reset", b"").close()
        s3.create_bucket(Bucket="docs")
        for name, text in files.items():
            s3.put_object(Bucket="docs", Key=name, Body=text)

    def state():
        listed = s3.list_objects_v2(Bucket="docs").get("Contents", [])
        return {"docs": {each["Key"]: (each["Size"], each["ETag"]) for each in listed}}

    return ServiceWorld(url, reset=reset, state=state)

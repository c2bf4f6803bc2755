"""Makes the bucket, and fails unless a write and a read work."""

import contextlib
import os
import sys

import botocore.session
from botocore.config import Config


def prepare(bucket: str) -> None:
    config = Config(connect_timeout=2, read_timeout=10, retries={"max_attempts": 0}, proxies={})
    client = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=config
    )
    exists = (client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou)
    with contextlib.suppress(*exists):
        client.create_bucket(Bucket=bucket)
    client.put_object(Bucket=bucket, Key=".ready", Body=b"ready")
    client.get_object(Bucket=bucket, Key=".ready")["Body"].read()
    client.delete_object(Bucket=bucket, Key=".ready")


if __name__ == "__main__":
    prepare(sys.argv[1])

"""Makes the folders that a user expects on an HDFS, and fails unless a write works."""

import getpass
import sys

from hdfs_native import Client

from tfos_app import storage


def prepare(root: str, user: str = getpass.getuser()) -> None:
    probe = f"{root}/tmp/.ready"
    storage.make_dirs(f"{root}/user/{user}")
    storage.write_bytes(probe, b"ready")
    storage.remove(probe)
    client = Client(root)
    client.set_permission("/tmp", 0o1777)
    client.set_owner(f"/user/{user}", user)


if __name__ == "__main__":
    storage.with_retries(lambda: prepare(*sys.argv[1:]), "a first write", timeout_s=2)

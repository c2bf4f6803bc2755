"""Makes the folders that users expect on an HDFS, and fails unless a write works."""

import getpass
import sys

from hdfs_native import Client

from tfos_app import storage


def prepare(root: str) -> None:
    probe = f"{root}/tmp/.ready"
    storage.make_dirs(f"{root}/user/{getpass.getuser()}")
    storage.write_bytes(probe, b"ready")
    storage.remove(probe)
    Client(root).set_permission("/tmp", 0o1777)


if __name__ == "__main__":
    storage.with_retries(lambda: prepare(sys.argv[1]), "a first write", timeout_s=2)

"""Hadoop's delegation tokens, from a driver's JVM to executors that have no Kerberos login.

YARN leaves a file of tokens in each container. Under other managers Spark keeps them inside its
JVMs, so they travel with the driver's settings, as the text of such a file.
"""

import base64
import functools
import os
import time
from typing import Any

from tfos_app.system import memory_files

FILE_VARIABLE = "HADOOP_TOKEN_FILE_LOCATION"

_FRESH_S = 3600


class Issuer:
    """Gets tokens from a session's JVM."""

    def __init__(self, jvm: Any, conf: Any) -> None:
        self._jvm, self._conf = jvm, conf
        self._credentials = jvm.org.apache.hadoop.security.Credentials()
        self._fetched_at: dict[str, float] = {}

    def is_due(self, root: str) -> bool:
        return time.time() - self._fetched_at.get(root, 0) > _FRESH_S

    def fetch(self, root: str) -> str:
        """All the tokens so far, with the newest for this file system."""
        self._fetched_at[root] = time.time()
        hadoop, io = self._jvm.org.apache.hadoop, self._jvm.java.io
        user = hadoop.security.UserGroupInformation.getCurrentUser()
        # A copy of those that Spark has fetched. The NameNode is asked only if none is its own.
        newest = user.getCredentials()
        store = hadoop.fs.Path(root).getFileSystem(self._conf)
        store.addDelegationTokens(user.getShortUserName(), newest)
        self._credentials.addAll(newest)
        content = io.ByteArrayOutputStream()
        self._credentials.writeTokenStorageToStream(io.DataOutputStream(content))
        return base64.b64encode(content.toByteArray()).decode()


def source() -> str:
    """Whose file this process has: "driver", "host" or, for none, ""."""
    file = os.environ.get(FILE_VARIABLE, "")
    return file and ("driver" if file.startswith("/proc/") else "host")


def install(text: str) -> None:
    if memory_files.ARE_AVAILABLE:
        os.environ[FILE_VARIABLE] = _file_with(text, os.getpid())


@functools.cache
def _file_with(text: str, pid: int) -> str:
    """In memory, so that only this user can read it, and a killed process leaves nothing."""
    descriptor = memory_files.create("tfos-tokens")
    os.write(descriptor, base64.b64decode(text))
    return f"/proc/{pid}/fd/{descriptor}"

"""Reads Hadoop's client settings from the folder where hdfs-native looks for them."""

import functools
import os
import re
from pathlib import Path
from xml.etree import ElementTree

from tfos_app.errors import SpecError

_VARIABLE = re.compile(r"\$\{([^}]+)\}")


def folder() -> Path | None:
    # In a YARN container, the submitter's settings, which Spark ships and uses itself.
    if "CONTAINER_ID" in os.environ:
        shipped = Path(os.environ.get("PWD", "."), "__spark_conf__", "__hadoop_conf__")
        if (shipped / "core-site.xml").exists():
            return shipped
    if conf_dir := os.environ.get("HADOOP_CONF_DIR"):
        return Path(conf_dir)
    if home := os.environ.get("HADOOP_HOME"):
        return Path(home, "etc", "hadoop")
    return None


def default_fs() -> str:
    """The value of fs.defaultFS, or "" if it has none."""
    values = read()
    return values.get("fs.defaultFS") or values.get("fs.default.name", "")


def is_name_service(authority: str) -> bool:
    """Whether `authority` stands for a group of NameNodes, not for one host."""
    return f"dfs.ha.namenodes.{authority}" in read()


def read() -> dict[str, str]:
    conf_dir = folder()
    if conf_dir is None:
        return {}
    values = _read(conf_dir / "core-site.xml") | _read(conf_dir / "hdfs-site.xml")
    return {
        name: _VARIABLE.sub(lambda match: values.get(match[1], match[0]), text)
        for name, text in values.items()
    }


def _read(file: Path) -> dict[str, str]:
    try:
        return _parse(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ElementTree.ParseError) as error:
        raise SpecError(
            f"Cannot read {file}: {error}. Repair it, or point HADOOP_CONF_DIR at another folder."
        ) from error


@functools.lru_cache(maxsize=8)
def _parse(content: bytes) -> dict[str, str]:
    return {
        item.findtext("name", "").strip(): item.findtext("value", "").strip()
        for item in ElementTree.fromstring(content).iter("property")
    }

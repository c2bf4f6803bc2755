"""Reads Hadoop's client settings from the folder where hdfs-native looks for them."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

from tfos_app.errors import SpecError

_VARIABLE = re.compile(r"\$\{([^}]+)\}")


def folder() -> Path | None:
    if conf_dir := os.environ.get("HADOOP_CONF_DIR"):
        return Path(conf_dir)
    if home := os.environ.get("HADOOP_HOME"):
        return Path(home, "etc", "hadoop")
    return None


def default_fs() -> str:
    """The value of fs.defaultFS, or "" if it has none."""
    values = _settings()
    value = values.get("fs.defaultFS") or values.get("fs.default.name", "")
    return _VARIABLE.sub(lambda match: values.get(match[1], match[0]), value)


def is_name_service(authority: str) -> bool:
    """Whether `authority` stands for a group of NameNodes, not for one host."""
    return f"dfs.ha.namenodes.{authority}" in _settings()


def _settings() -> dict[str, str]:
    conf_dir = folder()
    if conf_dir is None:
        return {}
    return _read(conf_dir / "core-site.xml") | _read(conf_dir / "hdfs-site.xml")


def _read(file: Path) -> dict[str, str]:
    try:
        root = ElementTree.parse(file).getroot()
    except FileNotFoundError:
        return {}
    except (OSError, ElementTree.ParseError) as error:
        raise SpecError(
            f"Cannot read {file}: {error}. Repair it, or point HADOOP_CONF_DIR at another folder."
        ) from error
    return {
        item.findtext("name", "").strip(): item.findtext("value", "").strip()
        for item in root.iter("property")
    }

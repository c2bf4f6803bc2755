"""The environment archive for YARN: conda-forge's Python, pip's packages, and then conda-pack.

Its name is a hash of all that goes into it, so it is built once and uploaded once. Only an archive
that has passed its check ever has that name.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote

import conda_pack
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tfos_app.errors import LaunchError, SpecError
from tfos_app.system import processes
from tfos_app.system.signals import SignalHandler
from tfos_app.system.text import read_text

PACKAGE = Path(__file__).parents[2]
# The cluster's own spark-submit brings these, in the release that its JVMs speak.
SPARK_PACKAGES = ("pyspark", "py4j")
_LAYOUT = 1
_DEEPEST_NESTING = 8
_NESTED = re.compile(r"(?:-[rc]|--requirement|--constraint)[ =]*(\S.*)")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[ =]*(\S.*)")
_LOOKS_LOCAL = re.compile(r"^\.|/|\.(whl|zip|tar\.gz)$")
_EDITABLE = re.compile(r"(-e|--editable)\b")
_BY_PRODUCTS = re.compile(r"\..*|__pycache__|.*\.egg-info")
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_STEP_S = 3600
_CHECK = (
    "import ssl, zlib, tensorflow, keras, tfos_app.cluster.node.agent; ssl.create_default_context()"
)
# YARN's time to unpack goes by the number of files.
_UNUSED = (
    *(f"*/site-packages/{name}/include/*" for name in ("tensorflow", "pyarrow")),
    *(f"*/site-packages/{name}/tests/*" for name in ("pandas", "pyarrow")),
    *("share/terminfo/*", "lib/terminfo", "share/man/*", "man/*"),
)
# OpenSSL looks for its authorities in the folder where the environment was built.
_CERTIFICATES = (
    "import os, sys; os.environ.setdefault('SSL_CERT_FILE', sys.prefix + '/ssl/cacert.pem')\n"
)


@dataclass(frozen=True)
class Contents:
    python: str
    pins: tuple[str, ...]
    """This library's dependencies, as installed here, so that a client's driver matches."""
    requirements: tuple[Path, ...]
    name: str


def contents_of(requirements: Sequence[Path]) -> Contents:
    if sys.platform != "linux":
        raise SpecError(
            "An archive is made for the system that packs it, and YARN's hosts run Linux. "
            "Run tfos pack on Linux, and pass the result with --archive."
        )
    python, pins = "{}.{}".format(*sys.version_info[:2]), _installed_dependencies()
    wanted = [each for file in requirements for each in _described(file, depth=0)]
    facts = [_LAYOUT, platform.machine(), python, pins, wanted, _digest(PACKAGE)]
    key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20]
    files = tuple(file.absolute() for file in requirements)
    return Contents(python, pins, files, f"python-{key}.tar.gz")


def _installed_dependencies() -> tuple[str, ...]:
    pins, pending = set(), [("tfos-app", "")]
    seen = set(pending)
    while pending:
        name, extra = pending.pop()
        for needed in map(Requirement, _installed(name).requires or ()):
            found = str(canonicalize_name(needed.name))
            applies = not needed.marker or needed.marker.evaluate({"extra": extra})
            if applies and found not in SPARK_PACKAGES:
                pins.add(f"{found}=={_installed(found).version}")
                new = {(found, each) for each in ("", *needed.extras)} - seen
                seen |= new
                pending += new
    # For --compat. It is small, and one archive then serves every job.
    major, minor, *_ = _installed("tensorflow").version.split(".")
    return (*sorted(pins), f"tf-keras=={major}.{minor}.*")


def _installed(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise SpecError(
            f"{name} is not installed here, and the archive takes its versions from this "
            "environment. Install tfos-app with pip, with its dependencies."
        ) from None


def _described(file: Path, depth: int) -> Iterator[str]:
    """Each requirement, and the content of the files and folders that it names."""
    if depth > _DEEPEST_NESTING:
        raise SpecError(
            f"{file} is more than {_DEEPEST_NESTING} requirement files deep. Does it name itself?"
        )
    for number, text in enumerate(read_text(file).splitlines(), 1):
        line = re.sub(r"(^|\s)#.*", "", text).strip()
        if _EDITABLE.match(line):
            raise SpecError(
                f"{file}, line {number}: an editable package would stay on this host. Remove -e."
            )
        if (nested := _NESTED.fullmatch(line)) and "://" not in line:
            yield from (line[:3], *_described(file.parent / nested[1], depth + 1))
        elif line:
            yield " ".join([line, *map(_digest, _local_paths(line, file.parent))])


def _local_paths(line: str, folder: Path) -> list[Path]:
    if links := _FIND_LINKS.fullmatch(line):
        # pip tries beside the requirements file first.
        candidates = [folder / links[1], Path(links[1].removeprefix("file://"))]
    elif url := re.search(r"file://([^\s;#]+)", line):
        candidates = [Path(unquote(url[1]))]
    else:
        text = re.split(r"[\[;]", line)[0].strip()
        candidates = [Path(text)] if _LOOKS_LOCAL.search(text) else []
    return [path for path in candidates if os.path.exists(path)]


def _digest(root: Path) -> str:
    digest = hashlib.sha256()
    for file in _files_under(root):
        with file.open("rb") as stream:
            content = hashlib.file_digest(stream, "sha256").hexdigest()
        digest.update(json.dumps([str(file.relative_to(root)), content]).encode())
    return digest.hexdigest()


def _files_under(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for child in sorted(root.iterdir()) if root.is_dir() else ():
        if not (_is_by_product(child) or (child.is_symlink() and child.is_dir())):
            yield from _files_under(child)


def _is_by_product(path: Path) -> bool:
    if path.name in ("build", "dist"):
        is_in_project = any(path.with_name(name).exists() for name in _PROJECT_FILES)
        return is_in_project and not (path / "__init__.py").exists()
    return bool(_BY_PRODUCTS.fullmatch(path.name))


def cache_folder() -> Path:
    if chosen := os.environ.get("TFOS_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfos").absolute()


def pack(contents: Contents) -> Path:
    """The archive in the cache, built first if need be."""
    archive = cache_folder() / contents.name
    if archive.exists():
        return archive
    conda = _conda()
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with (archive.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not archive.exists():
                with _work_folder(archive.parent) as work:
                    _build(conda, contents, work).replace(archive)
    except (OSError, conda_pack.CondaPackException) as error:
        raise LaunchError(
            f"Cannot pack in {archive.parent}: {error}. It takes 5 GB of disk; set TFOS_CACHE_DIR "
            "to use another folder."
        ) from None
    return archive


@contextlib.contextmanager
def _work_folder(cache: Path) -> Iterator[Path]:
    """It comes to hold gigabytes, so it goes after a signal too, and after a kill the next time."""
    for left in cache.glob("packing-*"):
        shutil.rmtree(left, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.enter_context(SignalHandler(partial(sys.exit, 128 + number), number))
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="packing-", dir=cache)))


def _build(conda: str, contents: Contents, work: Path) -> Path:
    prefix, archive = work / "env", work / contents.name
    channel = ("--override-channels", "--channel", "conda-forge")
    _run(
        f"Installing Python {contents.python} from conda-forge",
        *(conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel),
        *(f"python={contents.python}", "pip", "libstdcxx"),
    )
    _install(contents, prefix)
    print("Compressing...", file=sys.stderr, flush=True)
    conda_pack.pack(
        prefix=str(prefix),
        output=str(archive),
        compress_level=1,
        n_threads=-1,
        # pip may have replaced packages that came with conda's Python.
        ignore_missing_files=True,
        filters=[("exclude", pattern) for pattern in _UNUSED],
    )
    # A copy, unpacked as YARN does it, must work with neither the original nor our variables.
    shutil.rmtree(prefix)
    (copy := work / "copy").mkdir()
    _run("Unpacking a copy", "tar", "-xzf", archive, "-C", copy)
    bare = {"HOME": str(copy), "TF_CPP_MIN_LOG_LEVEL": "3"}
    _run("Importing from that copy", copy / "bin/python", "-I", "-c", _CHECK, env=bare)
    archive.chmod(0o644)
    return archive


def _install(contents: Contents, prefix: Path) -> None:
    site = prefix / f"lib/python{contents.python}/site-packages"
    # First, so that a requirement on tfos-app is met by this copy.
    shutil.copytree(PACKAGE, site / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    ours = metadata.distribution("tfos-app")
    (record := site / f"tfos_app-{ours.version}.dist-info").mkdir()
    (record / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: tfos-app\nVersion: {ours.version}\n"
    )
    (site / "tfos-certificates.pth").write_text(_CERTIFICATES)
    python = prefix / "bin/python"
    pip = (python, "-I", "-m", "pip", "--disable-pip-version-check", "--quiet")
    files = [part for file in contents.requirements for part in ("-r", file)]
    _run(
        "Installing TensorFlow and the requirements",
        *(*pip, "install", *contents.pins, *files),
        advice="If a requirement conflicts with a pinned version, install it in this environment "
        "first: the archive takes its versions from here.",
    )
    if shadowing := [name for name in SPARK_PACKAGES if (site / name).exists()]:
        _run("Leaving out Spark's own packages", *pip, "uninstall", "--yes", *shadowing)
    _run("Compiling", python, "-I", "-m", "compileall", "-q", site / PACKAGE.name)


def _conda() -> str:
    names = [*map(os.environ.get, ("MAMBA_EXE", "CONDA_EXE")), "micromamba", "mamba", "conda"]
    for name in filter(None, names):
        if found := shutil.which(name):
            return found
    raise SpecError(
        "Packing takes its Python from conda-forge, and none of micromamba, mamba and conda is on "
        "PATH. Install one (micromamba is a single file), or give submit a ready --archive."
    )


def _run(
    step: str, *command: str | Path, env: Mapping[str, str] | None = None, advice: str = ""
) -> None:
    print(f"{step}...", file=sys.stderr, flush=True)
    try:
        done = processes.run(command, _STEP_S, env=env)
    except processes.NoAnswer:
        raise LaunchError(f"{step} took over an hour. Check this host's package mirrors.") from None
    if done.returncode:
        output = (done.stdout + done.stderr).strip()[-4000:]
        raise LaunchError(f"{step} failed:\n{output}\n{advice}".rstrip())

"""The command line that puts a job's command in a container, or under its Volmap."""

import csv
import io
import os
import pwd
import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tfos_app.errors import LaunchError

RUNTIMES = ("docker", "podman", "apptainer")
# Variables that would change the runtime's own behaviour, if it had them.
_READ_BY_RUNTIMES = re.compile(
    r"HOME|PATH|TMPDIR|USER|(CONTAINERS|XDG|LD|DBUS)_.*|STORAGE_(DRIVER|OPTS)|"
    r"(DOCKER|CONTAINER)_(HOST|CONTEXT|CONNECTION|CONFIG|CERT_PATH|TLS_VERIFY|API_VERSION)"
)


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    env: dict[str, str]
    """Added to this process's."""
    user: str | None = None
    container_name: str | None = None
    """Of a container that a daemon or a monitor runs, outside this process's family."""


@dataclass(frozen=True)
class Container:
    image: str
    user: str
    volumes: Mapping[str, str] = field(default_factory=dict)
    runtime: str | None = None

    def found_runtime(self) -> str | None:
        return next(filter(shutil.which, [self.runtime] if self.runtime else RUNTIMES), None)

    def check(self) -> None:
        """On the host that is to run the command."""
        host = socket.gethostname()
        if self.image and not self.found_runtime():
            raise LaunchError(
                f"Image {self.image} needs a container runtime, and {host} has no "
                f"{self.runtime or 'docker, podman or apptainer'}. Install one, or pass "
                "--no-container to run Cmd on the host, with Volmap applied by bubblewrap."
            )
        if self.volumes and not self.image and not shutil.which("bwrap"):
            raise LaunchError(
                f"without a container, Volmap needs bubblewrap, and {host} has no bwrap. Install "
                "it (Debian, Ubuntu: apt-get install bubblewrap)."
            )
        if missing := [path for path in self.volumes if not os.path.exists(path)]:
            raise LaunchError(
                f"Volmap: {missing[0]} does not exist on {host}. Make it, or correct it."
            )
        self._check_user(host)

    def invocation(
        self, command: list[str], env: Mapping[str, str], name: str, requests: list[str]
    ) -> Invocation:
        """`requests` are Docker's options for processors and memory."""
        if not self.image:
            wrapper = _bubblewrap(self.volumes) if self.volumes else []
            return Invocation([*wrapper, *command], dict(env), self._other_user())
        runtime = self.found_runtime() or self.runtime or RUNTIMES[0]
        mounts = [word for pair in self.volumes.items() for word in ("--mount", _mount(*pair))]
        if runtime == "apptainer":
            # Without --no-eval, it runs the values of variables through a shell.
            options = ["--cleanenv", "--no-eval", *(["--fakeroot"] if self._other_user() else [])]
            words = [runtime, "exec", *options, *mounts, self._apptainer_image(), *command]
            return Invocation(words, {f"APPTAINERENV_{key}": text for key, text in env.items()})
        # By name alone, a value is on no command line, where other users could read it.
        hidden = {k: text for k, text in env.items() if not _READ_BY_RUNTIMES.fullmatch(k)}
        variables = [f"--env={key}" if key in hidden else f"--env={key}={env[key]}" for key in env]
        options = ["--rm", f"--name={name}", "--network=host", "--entrypoint=", *requests]
        options += [f"--user={self.user}"] if self.user else []
        words = [runtime, "run", *options, *mounts, *variables, self.image, *command]
        return Invocation(words, hidden, container_name=name)

    def _apptainer_image(self) -> str:
        is_own = "://" in self.image or self.image.endswith(".sif") or os.path.exists(self.image)
        return self.image if is_own else f"docker://{self.image}"

    def _other_user(self) -> str | None:
        account = account_of(self.user)
        is_this_one = account is not None and account.pw_uid == os.geteuid()
        return self.user if self.user and not is_this_one else None

    def _check_user(self, host: str) -> None:
        if not self._other_user():
            return
        fix = "Pass -p User= to run as yourself."
        if not self.image and not account_of(self.user):
            raise LaunchError(f"User {self.user} does not exist on {host}. {fix}")
        if not self.image and os.geteuid():
            raise LaunchError(f"without a container, only root can become User {self.user}. {fix}")
        if self.image and self.found_runtime() == "apptainer" and self.user not in ("root", "0"):
            raise LaunchError(f"Apptainer runs as you or as root, not as User {self.user}. {fix}")


def account_of(user: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        return None


def _mount(source: str, target: str) -> str:
    """The runtimes read this as a line of CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={source}", f"destination={target}"])
    return line.getvalue().removesuffix("\r\n")


def _bubblewrap(volumes: Mapping[str, str]) -> list[str]:
    """The host's files, with the volumes on top. No mount point is made on the host's disk."""
    targets = sorted((Path(os.path.realpath(target)), source) for source, target in volumes.items())
    outer = [t for t, _ in targets if not any(other in t.parents for other, _ in targets)]
    absent = [target for target in outer if not target.exists()]
    rebuilt = sorted({next(filter(Path.exists, target.parents)) for target in absent})
    words = ["bwrap", "--die-with-parent"]
    words += [] if Path("/") in rebuilt else ["--dev-bind", "/", "/"]
    for folder in rebuilt:
        words += _copy_of(folder)
    for target, source in targets:
        words += ["--bind", source, str(target)]
    # A file made in a copy would be lost without a word, which suits only /tmp.
    for folder in rebuilt:
        words += [] if folder == Path("/tmp").resolve() else ["--remount-ro", str(folder)]
    return [*words, "--"]


def _copy_of(folder: Path) -> Iterator[str]:
    if folder != Path("/"):
        yield from ("--tmpfs", str(folder))
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink():
            yield from ("--symlink", os.readlink(entry), str(entry))
        else:
            yield from ("--dev-bind-try", str(entry), str(entry))

"""Processes and containers of the deployment trial. Buildah runs each container in a chroot."""

import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]


def run(*command: Any, **options: Any) -> str:
    """Return a command's output, or end the trial with it."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    output = result.stdout + result.stderr
    require(result.returncode == 0, f"{' '.join(map(str, command))} failed:\n{output[-4000:]}")
    return result.stdout


def require(condition: Any, message: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {message}")


def wait_until(condition: Callable[[], Any], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"waited {seconds} s for {what}")
        time.sleep(0.2)


class Process:
    """A command that runs in the background, and writes to a log."""

    def __init__(self, log: Path, *command: Any, **options: Any) -> None:
        self.log = log
        with log.open("w") as file:
            arguments = list(map(str, command))
            self._process = subprocess.Popen(arguments, stdout=file, stderr=file, **options)

    def require_running(self) -> None:
        require(self._process.poll() is None, f"{self.log.stem} ended:\n{self.tail}")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def require_success(self) -> None:
        require(self._process.wait() == 0, f"{self.log.stem} failed:\n{self.tail}")

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self._process.pid)
            for process in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()

    @property
    def tail(self) -> str:
        return self.log.read_text()[-4000:]


@dataclass(frozen=True)
class Container:
    """What a pod or a service asks for. ``mounts`` has buildah's ``SOURCE:TARGET[:ro]``."""

    name: str
    command: list[str]
    user: str
    environment: dict[str, str] = field(default_factory=dict)
    mounts: list[str] = field(default_factory=list)


class Image:
    """The image of deploy/Dockerfile, in a storage of its own."""

    def __init__(self, base: Path, work: Path) -> None:
        self._work = work
        self._buildah = "buildah", "--storage-driver", "vfs", "--root", work / "storage"
        self._buildah += "--runroot", work / "run"
        dockerfile = ROOT / "deploy" / "Dockerfile"
        base_name = dockerfile.read_text().split("\nFROM ")[1].split()[0]
        draft = self._call("from", "scratch")
        self._call("copy", draft, base, "/")
        variables = "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "PIP_NO_INDEX=1"
        for variable in *variables, "PIP_FIND_LINKS=/wheels":
            self._call("config", "--env", variable, draft)
        self._call("commit", "--rm", draft, f"docker.io/library/{base_name}")
        options = "--isolation", "chroot", "--pull-never", "--format", "docker"
        self._call("build", *options, "--tag", "trial", "--file", dockerfile, ROOT)
        # A copy for each container would take gigabytes, so all share one root file system.
        self._instance = self._call("from", "--pull-never", "trial")
        self._root = Path(self._call("mount", self._instance))

    def start(self, container: Container, hosts: list[str]) -> Process:
        """Start a container, in which these names stand for 127.0.0.1."""
        options = ["--isolation=chroot", "--no-hosts", f"--user={container.user}"]
        options += [f"--env={name}={value}" for name, value in container.environment.items()]
        options += [f"--volume={mount}" for mount in container.mounts]
        names = " ".join(["localhost", socket.gethostname(), *hosts])
        (self._root / "etc/hosts").write_text(f"127.0.0.1 {names}\n")
        command = *self._buildah, "run", *options, self._instance, "--", *container.command
        return Process(self._work / f"{container.name}.log", *command)

    def kernel_files(self) -> set[str]:
        return {path.name for path in (self._root / "var/cache/daskelm").rglob("*.nbc")}

    def _call(self, *arguments: Any) -> str:
        return run(*self._buildah, *arguments).strip()


def owned_by(folder: Path, user: int) -> Path:
    for path in folder, *folder.rglob("*"):
        shutil.chown(path, user, user)
    return folder

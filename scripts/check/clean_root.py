"""A clean Debian system in a folder, and a reader of Dockerfiles that builds in one.

Its mounts last as long as the caller's mount namespace, so the caller must have one of its own.
"""

import json
import os
import shlex
import shutil
import ssl
import subprocess
from pathlib import Path
from string import Template

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CERTIFICATES = "/run/host-certificates.pem"
_PASSED_ON = "PIP_INDEX_URL", "PIP_FIND_LINKS", "http_proxy", "https_proxy", "no_proxy"


def mount(*arguments: object) -> None:
    subprocess.run(["mount", *map(str, arguments)], check=True)


class Root:
    """A fresh layer over debootstrap's smallest system, which is kept in `cache`."""

    def __init__(self, suite: str, cache: Path, folder: Path) -> None:
        if not (base := cache / suite).exists():
            partial = cache / f"{suite}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            subprocess.run(["debootstrap", "--variant=minbase", suite, partial], check=True)
            partial.rename(base)
        self.path, upper, work = (folder / name for name in ("root", "upper", "work"))
        for path in (self.path, upper, work):
            path.mkdir(parents=True)
        layers = f"lowerdir={base},upperdir={upper},workdir={work}"
        mount("-t", "overlay", "-o", layers, "overlay", self.path)
        for kind, inside in [("proc", "proc"), ("tmpfs", "run"), ("tmpfs", "dev/shm")]:
            mount("-t", kind, kind, self / inside)
        (self / "etc/hosts").write_text("127.0.0.1 localhost\n")
        self.user, self.folder, self.variables = "root", "/", {"PATH": PATH}
        self._installing = self._package_sources()

    def __truediv__(self, inside: str | Path) -> Path:
        return self.path / str(inside).lstrip("/")

    def command(self, *words: str, online: bool = False, **variables: str) -> list[str]:
        """What runs `words` inside, with none of this machine's environment."""
        variables = self.variables | (self._installing if online else {}) | variables
        enter = ["chroot", f"--userspec={self.user}", str(self.path)]
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*enter, "env", "-i", "-C", self.folder, *settings, *words]

    def shell(self, line: str) -> None:
        command = self.command("sh", "-c", line, online=True, DEBIAN_FRONTEND="noninteractive")
        subprocess.run(command, check=True)

    def has_compiler(self) -> bool:
        names = "usr/bin/cc", "usr/bin/*gcc*", "usr/bin/clang*", "usr/include/**/gmp.h"
        return any(found for name in names for found in self.path.glob(name))

    def _package_sources(self) -> dict[str, str]:
        """Lets pip inside find packages as pip outside does."""
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        for wheels in filter(os.path.isdir, variables.get("PIP_FIND_LINKS", "").split()):
            mount("--bind", "--read-only", "--mkdir", wheels, self / wheels)
        if trusted := ssl.get_default_verify_paths().cafile:
            shutil.copy(trusted, self / _CERTIFICATES)
            variables |= {"PIP_CERT": _CERTIFICATES, "SSL_CERT_FILE": _CERTIFICATES}
        return variables


def build(dockerfile: Path, context: Path, cache: Path, folder: Path) -> tuple[Root, list[str]]:
    """Follows a one-stage Dockerfile. Returns the system that it makes, and its command."""
    lines = [line for line in dockerfile.read_text().splitlines() if not line.startswith("#")]
    joined = "\n".join(lines).replace("\\\n", "").splitlines()
    (_, image), *steps = (line.split(maxsplit=1) for line in joined if line)
    assert image.startswith("debian:"), f"debootstrap cannot stand in for {image}"
    root = Root(image.removeprefix("debian:").removesuffix("-slim"), cache, folder)
    start = {"ENTRYPOINT": [], "CMD": []}
    for instruction, text in steps:
        match instruction:
            case "RUN":
                root.shell(text)
            case "COPY":
                *sources, target = shlex.split(text)
                for source in sources:
                    copy = shutil.copytree if (context / source).is_dir() else shutil.copy
                    copy(context / source, root / Path(root.folder, target))
            case "WORKDIR":
                (root / text).mkdir(exist_ok=True)
                root.folder = text
            case "ENV":
                pairs = shlex.split(Template(text).substitute(root.variables))
                root.variables |= dict(pair.split("=", 1) for pair in pairs)
            case "USER":
                root.user = text
            case "ENTRYPOINT" | "CMD":
                start[instruction] = json.loads(text)
            case _:
                assert instruction in ("VOLUME", "EXPOSE"), f"{instruction} is not understood"
    return root, start["ENTRYPOINT"] + start["CMD"]

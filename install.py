"""A1111 and Forge run this at every start. It adds what is missing and changes nothing that is there."""

import re
import subprocess
import sys
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

NEEDED = ("beautifulsoup4", "diffusers", "filelock", "psutil", "pyyaml", "tqdm") + ("tomli",) * (
    sys.version_info < (3, 11)
)


def installed() -> dict[str, str]:
    # Reversed: of two copies on the path, the first is the one that gets imported.
    packages = reversed(list(metadata.distributions()))
    return {re.sub(r"[-_.]+", "-", name).lower(): p.version for p in packages if (name := p.name)}


def requirement(name: str, versions: dict[str, str]) -> str:
    """No one diffusers fits every host, and its metadata does not say which torch and transformers it needs."""

    def older(package: str, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", versions.get(package, "999"))[:2])) < version

    if name == "diffusers" and not older("transformers", 5, 0):
        return "diffusers>=0.37"
    if name == "diffusers" and (older("torch", 2, 6) or older("transformers", 4, 50)):
        return "diffusers==0.31.0"
    return name


def is_missing(name: str) -> bool:
    try:
        metadata.version(name)
    except metadata.PackageNotFoundError:
        return True
    return False


def main() -> int:
    if not (missing := list(filter(is_missing, NEEDED))):
        return 0
    versions = installed()
    with tempfile.TemporaryDirectory() as folder:
        # Held to the installed versions, pip fails rather than change one.
        constraints = Path(folder, "constraints.txt")
        constraints.write_text("".join(f"{name}==={version}\n" for name, version in versions.items()), encoding="utf-8")
        wanted = [requirement(name, versions) for name in missing]
        print(f"Tagloom: installing {', '.join(wanted)}")
        return subprocess.call([sys.executable, "-m", "pip", "install", "-q", "-c", str(constraints), *wanted])


# ComfyUI's Manager runs this file too, after requirements.txt. Only a webui has `launch`.
if __name__ == "__main__" and find_spec("launch"):
    sys.exit(main())

"""A1111 and Forge run this at every start. It adds what is missing and changes nothing that is there."""

import runpy
import subprocess
import sys
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

NEEDED = ["beautifulsoup4", "diffusers", "filelock", "psutil", "pyyaml", "tqdm"]
if sys.version_info < (3, 11):
    NEEDED.append("tomli")


def is_missing(name: str) -> bool:
    try:
        metadata.version(name)
    except metadata.PackageNotFoundError:
        return True
    return False


def main() -> int:
    missing = list(filter(is_missing, NEEDED))
    if not missing:
        return 0
    # By its path, since `import engine` may find another extension's.
    pip_arguments = runpy.run_path(str(Path(__file__).parent / "engine" / "packages.py"))["pip_arguments"]
    print(f"Tagloom: installing {', '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call([sys.executable, "-m", "pip", "-q", *pip_arguments(missing, Path(folder, "held.txt"))])


# ComfyUI's Manager runs this file too, after requirements.txt. Only a webui has `launch`.
if __name__ == "__main__" and find_spec("launch"):
    sys.exit(main())

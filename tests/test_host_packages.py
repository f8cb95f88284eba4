"""Each way of installing into a host, with the real pip and uv, and the package that the Comfy Registry gets."""

import json
import os
import re
import shlex
import shutil
import subprocess
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from kit import ROOT, TAGLOOM

pytestmark = pytest.mark.installs

# What a ComfyUI has, by the time at which it was installed. Its pip is of that time too.
HOSTS = {
    "transformers-4.50": "transformers==4.50.3 huggingface_hub==0.30.2 safetensors==0.5.3 pip==23.2.1",
    "transformers-4.57": "transformers==4.57.6 huggingface_hub==0.36.0 safetensors==0.7.0 pip==25.3",
    "transformers-5.3": "transformers==5.3.0 huggingface_hub==1.6.0 safetensors==0.7.0 pip",
    "newest": "transformers pip",
}
EVERY_HOST = "torch numpy pillow psutil pyyaml requests scipy tqdm"
VERSIONS = "import json, importlib.metadata as m; print(json.dumps({p.name: p.version for p in m.distributions()}))"
REGISTER = f"import runpy; runpy.run_path({TAGLOOM[1]!r})['register']()\n"
REMEDY = REGISTER + "from tagloom.engine.errors import not_installed; print(not_installed('diffusers', 'bs4'))"
IMPORTS = REGISTER + "import bs4, tagloom.engine.training.loop, tagloom.engine.families.sd.model\n"
IMPORTS += "import tagloom.engine.families.flux.model"


def output(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scripts_of(environment):
    return environment / ("Scripts" if os.name == "nt" else "bin")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """The folder with uv and comfy-cli."""
    venv.create(folder := tmp_path_factory.mktemp("tools"), with_pip=True)
    output(scripts_of(folder) / "python", "-m", "pip", "install", "uv")
    output(scripts_of(folder) / "uv", "pip", "install", "--python", folder, "comfy-cli")
    return scripts_of(folder)


class Host:
    def __init__(self, folder, uv, packages):
        venv.create(folder, symlinks=os.name != "nt")
        self.python = scripts_of(folder) / "python"
        self.uv = uv
        self.share_torch()
        self.uv_pip("install", *EVERY_HOST.split(), *packages.split())

    def run(self, *arguments, **options):
        return output(self.python, *arguments, **options)

    def pip(self, *arguments):
        self.run("-m", "pip", *arguments, cwd=ROOT, PIP_NO_COMPILE="0")  # pip reads this 0 as "do not compile"

    def uv_pip(self, *arguments):
        output(self.uv, "pip", *arguments, cwd=ROOT, UV_PYTHON=str(self.python))

    def versions(self):
        """Isolated, or it would list the checkout's own egg-info."""
        return json.loads(self.run("-I", "-c", VERSIONS))

    def share_torch(self):
        """This Python's, as hard links: nothing is downloaded, and nothing that pip does there can harm it."""
        site = Path(self.run("-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
        for package in metadata.distributions():
            if not re.match("torch$|triton|nvidia|cuda", package.name):
                continue
            for name in {file.parts[0] for file in package.files} - {".."}:
                if (source := Path(package.locate_file(name))).is_dir():
                    shutil.copytree(source, site / name, copy_function=link_or_copy, dirs_exist_ok=True)


def link_or_copy(source, target):
    if os.path.exists(target):
        return
    try:
        os.link(source, target)
    except OSError:  # another drive
        shutil.copy(source, target)


def as_the_readme_says(host):
    host.pip("install", "-r", "requirements.txt")


def requirement_lines():
    lines = (line.partition("#")[0].strip() for line in (ROOT / "requirements.txt").read_text().splitlines())
    return list(filter(None, lines))


def manager_with_pip(host):
    for line in requirement_lines():
        host.pip("install", line)


def manager_with_uv(host):
    for line in requirement_lines():
        host.uv_pip("install", line)


def as_the_error_says(host):
    host.pip(*shlex.split(host.run("-c", REMEDY).partition(" -m pip ")[2]))


def as_a_webui_does(host):
    (webui := host.python.parents[1] / "webui").mkdir()
    (webui / "launch.py").touch()
    host.run(ROOT / "install.py", PYTHONPATH=str(webui), PIP_NO_COMPILE="0")


@pytest.fixture(scope="module", params=HOSTS)
def built_host(request, tools, tmp_path_factory):
    yield Host(folder := tmp_path_factory.mktemp("host"), tools / "uv", HOSTS[request.param])
    shutil.rmtree(folder)


@pytest.fixture
def host(built_host):
    """As it was built, whatever the last test did to it."""
    built = built_host.versions()
    yield built_host
    if added := built_host.versions().keys() - built.keys():
        built_host.uv_pip("uninstall", *added)
    built_host.uv_pip("install", "--no-deps", *(f"{name}=={version}" for name, version in built.items()))


@pytest.fixture(scope="module")
def working_sets():
    """Importing takes long, and most ways end with the same versions."""
    return []


@pytest.mark.parametrize(
    "install", [as_the_readme_says, manager_with_pip, manager_with_uv, as_the_error_says, as_a_webui_does]
)
def test_installing_changes_no_package_and_the_models_import(host, install, working_sets):
    before = host.versions()
    install(host)
    after = host.versions()
    assert {name: after.get(name) for name in before} == before
    if after not in working_sets:
        host.run("-c", IMPORTS)
        working_sets.append(after)


@pytest.mark.parametrize("built_host", ["transformers-4.57"], indirect=True)
def test_another_packs_diffusers_stays(host):
    host.uv_pip("install", "diffusers==0.33.1")
    as_the_readme_says(host)
    assert host.versions()["diffusers"] == "0.33.1"


@pytest.mark.parametrize("built_host", ["transformers-4.57"], indirect=True)
def test_installing_mends_a_host_that_the_newest_diffusers_broke(host):
    host.uv_pip("install", "--upgrade-package", "huggingface_hub", "diffusers>=0.44")
    as_the_readme_says(host)
    assert host.versions()["transformers"] == "4.57.6"
    host.run("-c", "from transformers import CLIPTextModel; from diffusers import AutoencoderKL")


def test_the_registrys_package_runs_no_installer_and_has_all_that_comfyui_needs(tools, tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache"))
    output("git", "init", cwd=source)
    output("git", "add", "--all", cwd=source)
    home = str(tmp_path)  # where comfy-cli keeps its settings
    output(tools / "comfy", "--skip-prompt", "node", "pack", cwd=source, HOME=home, USERPROFILE=home, DO_NOT_TRACK="1")
    with zipfile.ZipFile(source / "node.zip") as package:
        names = set(package.namelist())
        programs = {name: package.read(name).decode() for name in names if name.endswith(".py")}
    assert [name for name, text in programs.items() if "subprocess" in text and re.search(r"\bpip\b", text)] == []
    assert [name for name, text in programs.items() if re.search(r"(?<![.\w])(eval|exec)\(", text)] == []
    needed = output("git", "ls-files", "engine", "nodes", "web", "example_workflows", "requirements*", cwd=source)
    assert {*needed.splitlines(), "__init__.py", "__main__.py", "cli.py", "pyproject.toml"} <= names

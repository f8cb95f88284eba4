"""What the tab asks of a webui, with the webui's modules mocked."""

import importlib
import os
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from kit import IMAGE, write

from tagloom.engine.errors import TagloomError
from tagloom.engine.runs.delivery import deliver
from tagloom.engine.settings import DatasetSettings


def test_a_shared_webui_reads_only_its_owners_folders(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "modules", MagicMock())
    webui = importlib.import_module("tagloom.ui.webui")
    write(tmp_path, {"open/a.png": IMAGE, "private/b.png": IMAGE, "open/list.json": '[{"image": "../private/b.png"}]'})
    monkeypatch.setenv("TAGLOOM_DATASETS", str(tmp_path / "open"))
    host, webui.shared.cmd_opts.webui_is_non_local = webui.Webui(), True
    assert len(host.read_dataset(DatasetSettings(tmp_path / "open")).examples) == 1
    for path in ("private", "open/../private", "open/list.json"):
        with pytest.raises(TagloomError, match="TAGLOOM_DATASETS"):
            host.read_dataset(DatasetSettings(tmp_path / path))
    with pytest.raises(TagloomError, match="from the lists"):
        host.check_model(str(tmp_path / "private"))
    webui.shared.cmd_opts.webui_is_non_local = False
    assert len(host.read_dataset(DatasetSettings(tmp_path / "private")).examples) == 1


@pytest.mark.parametrize("functions", [["unload_model_weights", "send_model_to_device"], ["unload_model_weights"]])
def test_the_hosts_model_leaves_and_comes_back_where_the_host_needs_that(monkeypatch, functions):
    monkeypatch.setitem(sys.modules, "modules", MagicMock())
    webui = importlib.import_module("tagloom.ui.webui")
    monkeypatch.setattr(webui, "sd_models", models := MagicMock(spec=["model_data", *functions]))
    with webui.Webui().lending_gpu():
        assert [call[0] for call in models.method_calls] == functions[:1]
    assert [call[0] for call in models.method_calls] == functions


def test_a_forges_model_leaves_ram_and_is_due_to_be_loaded_again(monkeypatch):
    class Model:
        def __init__(self):
            self.patcher = self  # a real one is full of cycles

    class Placeholder:
        pass

    monkeypatch.setitem(sys.modules, "modules", MagicMock())
    webui = importlib.import_module("tagloom.ui.webui")
    held = SimpleNamespace(sd_model=Model(), forge_hash="the chosen checkpoint")
    on_gpu = [held.sd_model]
    host = SimpleNamespace(model_data=held, FakeInitialModel=Placeholder, unload_model_weights=on_gpu.clear)
    monkeypatch.setattr(webui, "sd_models", host)
    model = weakref.ref(held.sd_model)
    with webui.Webui().lending_gpu():
        assert model() is None
    assert isinstance(held.sd_model, Placeholder)  # the token counter asks it
    assert not held.forge_hash  # else Generate would take the placeholder for the chosen checkpoint


def test_delivery_replaces_no_file_and_copies_once(tmp_path):
    write(tmp_path, {"new.safetensors": "new", "loras/cat.safetensors": "old"})
    for _ in range(2):
        assert deliver(tmp_path / "new.safetensors", tmp_path / "loras", "cat").name == "cat-2.safetensors"
    assert {path.name: path.read_text() for path in (tmp_path / "loras").iterdir()} == {
        "cat.safetensors": "old",
        "cat-2.safetensors": "new",
    }


@pytest.mark.parametrize("way", ["caption file", "metadata file", "linked image", "linked caption"])
def test_a_shared_webui_shows_nothing_that_a_dataset_points_to_outside(tmp_path, monkeypatch, way):
    monkeypatch.setitem(sys.modules, "modules", MagicMock())
    webui = importlib.import_module("tagloom.ui.webui")
    monkeypatch.setenv("TAGLOOM_DATASETS", str(tmp_path / "open"))
    webui.shared.cmd_opts.webui_is_non_local = True
    write(tmp_path / "private", {"b.png": IMAGE, "b.txt": "secret", "m.json": '{"a": {"caption": "secret"}}'})
    files = {"a.png": IMAGE, "l.json": '[{"image": "a.png", "caption": "../private/b.txt"}]'}
    files["d.toml"] = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = '.'\nmetadata_file = '../private/m.json'"
    folder = write(tmp_path / "open", files)
    if way.startswith("linked"):
        if os.name == "nt":
            pytest.skip("making a link needs a privilege on Windows")
        link, target = ("c.png", "b.png") if way == "linked image" else ("a.txt", "b.txt")
        (folder / link).symlink_to(tmp_path / "private" / target)
    data = folder / {"caption file": "l.json", "metadata file": "d.toml"}.get(way, "")
    with pytest.raises(TagloomError, match="TAGLOOM_DATASETS"):
        webui.Webui().read_dataset(DatasetSettings(data))

"""The nodes in a real ComfyUI."""

import json
import re
import shutil
from urllib.parse import quote

import numpy as np
import psutil
import pytest
import torch
from comfy_host import NEEDS_HOST, chain
from flow_files import separate_files
from kit import (
    IMAGE,
    TEMPLATES,
    blank_configs,
    same_tensors,
    template_graph,
    trained_weights,
    wait_for,
    widget_names,
    write,
    write_blank_model,
)
from PIL import Image
from safetensors.torch import save_file

from tagloom.engine.jobs.events import EventReader

pytestmark = [pytest.mark.comfyui, NEEDS_HOST]


@pytest.fixture(autouse=True)
def no_earlier_runs(comfy):
    """Train Step would reuse them."""
    shutil.rmtree(comfy.base / "output" / "tagloom", ignore_errors=True)


def trained_steps(run):
    return [step for line in run.events.read_text().splitlines() if (step := json.loads(line).get("first_step"))]


def models_written(comfy):
    return {path: path.stat().st_mtime_ns for path in comfy.base.glob("[om]*/**/*.safetensors")}


def test_the_pack_loads_with_its_help_and_templates(comfy):
    nodes = {name: info for name, info in comfy.call("/object_info").items() if name.startswith("Tagloom")}
    assert len(nodes) == 28
    assert not re.search(r"FAILED.*tag-loom|tag-loom.*(toml|Error)", comfy.log())
    assert "/extensions/tag-loom/tagloom.js" in comfy.call("/extensions")
    for name, info in nodes.items():
        page = comfy.fetch(f"/extensions/tag-loom/docs/{name}.md").decode()
        assert page.startswith(f"# {info['display_name']}\n")
    assert sorted(comfy.call("/workflow_templates")["tag-loom"]) == [path.stem for path in TEMPLATES]
    assert comfy.fetch(quote(f"/api/workflow_templates/tag-loom/{TEMPLATES[0].name}")) == TEMPLATES[0].read_bytes()


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_runs_given_a_folder_and_a_checkpoint(comfy, data, path):
    info = comfy.call("/object_info")
    graph = template_graph(path, lambda kind: widget_names(info[kind]["input"]))
    small, names = chain(data, ""), {}
    for node, (kind, inputs) in graph.items():
        if kind == "TagloomLoadCaptions":
            inputs["folder"] = str(data)
        elif kind == "TagloomTrainStep":
            names[node] = f"{path.stem} {inputs['name']}"
            inputs |= {"checkpoint": "sd15.safetensors", "steps": 2, "name": names[node], "settings": ["settings", 0]}
        elif kind == "KSampler":
            inputs["steps"] = 2
        elif kind == "TagloomLearningReport":
            inputs["passes"] = 100
    comfy.complaints()
    outputs = comfy.run(graph | {"samples": small["samples"], "settings": small["settings"]})
    assert comfy.complaints() == []
    for node, (kind, inputs) in graph.items():
        if kind in ("SaveImage", "PreviewImage"):
            assert comfy.pixels(outputs[node])[0].std() > 1
        if kind == "TagloomLearningReport":
            assert "The best save is step" in outputs[node]["tagloom"][0]["text"]
        if kind == "TagloomTrainStep":
            assert comfy.pixels({"images": outputs[node]["tagloom"][0]["pictures"]})[0].std() > 1
            assert f"{names[node]}.safetensors" in comfy.call(
                "/models/" + ("checkpoints" if inputs["preset"] == "full" else "loras")
            )
        elif kind in ("TagloomLoadCaptions", "TagloomPreviewCaptions", "TagloomTagExposure"):
            assert re.search("12 images|1 of 12|Each of the", outputs[node]["tagloom"][0]["text"])
    pictures = [outputs[node]["images"][0]["filename"] for node, (kind, _) in graph.items() if kind == "SaveImage"]
    assert pictures == sorted(pictures)
    assert bool(names) == (path.stem != "Preview captions")


@pytest.mark.parametrize("family", ["sd15", "sd2", "sdxl"])
def test_the_hosts_loaders_take_what_the_chain_trains(comfy, data, family):
    base = comfy.checkpoint(family).name
    options = {"family": family, "train_text_encoder": True}
    comfy.run(chain(data, f"{family}-lora", learning_rate=3e-3, rank=4, alpha=2, **options))
    comfy.run(chain(data, f"{family}-full", "full", 2, family=family, learning_rate=1e-4))
    before = comfy.picture(base)
    assert before.std() > 1
    lora = f"{family}-lora.safetensors"
    assert (comfy.picture(base, lora, (0, 0)) == before).all()
    for changed in (comfy.picture(base, lora, (1, 0)), comfy.picture(base, lora, (0, 1))):
        assert (changed != before).any()
    assert np.abs(comfy.picture(f"{family}-full.safetensors") - before).mean() > 0.1
    assert comfy.complaints() == []
    comfy.forget()


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_an_applied_state_draws_what_its_file_draws(comfy, data, mode):
    graph = chain(
        data, f"applied-{mode}", mode, 2, learning_rate=3e-3 if mode == "lora" else 1e-4, train_text_encoder=True
    )
    graph["base"] = ("CheckpointLoaderSimple", {"ckpt_name": "sd15.safetensors"})

    def applied(strength):
        inputs = {"state": ["train", 0], "model": ["base", 0], "clip": ["base", 1], "strength": strength}
        return comfy.drawn(graph | {"apply": ("TagloomApplyState", inputs)}, "apply")

    loaded = comfy.drawn(graph | {"own": ("TagloomLoadState", {"state": ["train", 0], "strength": 1})}, "own", "own")
    mapped = {region.path for region in psutil.Process(comfy.process.pid).memory_maps()}
    assert str(comfy.run_named(f"applied-{mode}").result) not in mapped  # Windows could not replace it
    file = f"applied-{mode}.safetensors"
    expected = comfy.picture("sd15.safetensors", file) if mode == "lora" else comfy.picture(file)
    assert (loaded == expected).all()
    assert np.abs(applied(1) - expected).max() <= 1
    assert np.abs(applied(0) - (plain := comfy.picture("sd15.safetensors"))).max() <= 1
    assert np.abs(expected - plain).mean() > 0.1
    comfy.forget()


def test_the_log_check_can_fail(comfy):
    save_file({"lora_unet_wrong.lora_up.weight": torch.ones(1, 1)}, comfy.base / "models" / "loras" / "bad.safetensors")
    comfy.picture("sd15.safetensors", "bad.safetensors")
    assert "lora_unet_wrong" in comfy.complaints()[-1]


def test_images_and_texts_from_other_nodes_are_joined_previewed_and_trained(comfy, tmp_path):
    graph = chain(write(tmp_path, {"a.png": IMAGE, "a.txt": "from a folder"}), "joined", steps=3, log_captions=True)
    preview = {"image_number": 2, "name_contains": "image", "first_epoch": 0, "epochs": 2}
    graph |= {
        "made": ("EmptyImage", {"width": 96, "height": 64, "batch_size": 2, "color": 0x2040F0}),
        "own": ("TagloomCaptionsFromImages", {"images": ["made", 0], "texts": "one\ntwo", "shuffle_seed": 0}),
        "rules": ("TagloomTagRules", {"captions": ["own", 0], "trigger": "ohwx"}),
        "join": ("TagloomJoinCaptions", {"captions": ["load", 0], "more": ["rules", 0]}),
        "shuffle": ("TagloomShuffleTags", {"captions": ["join", 0], "keep_tags": 0}),
        "preview": ("TagloomPreviewCaptions", {"captions": ["cut", 0]} | preview),
        "picture": ("PreviewImage", {"images": ["preview", 1]}),
        "text": ("PreviewAny", {"source": ["preview", 0]}),
        "drawn": ("PreviewImage", {"images": ["train", 3]}),
    }
    outputs = comfy.run(graph)
    assert outputs["text"]["text"] == ["ohwx, two\nohwx, two"]
    assert (comfy.pixels(outputs["picture"])[0] == (0x20, 0x40, 0xF0)).all()
    run = comfy.run_named("joined")
    assert {json.loads(line)["caption"] for line in run.caption_log.open()} == {
        "from a folder",
        "ohwx, one",
        "ohwx, two",
    }
    for pixels, step in zip(comfy.pixels(outputs["drawn"]), (0, 3), strict=True):
        assert np.abs(pixels - np.asarray(Image.open(run.sample_at(step, 0)))).max() <= 1


def test_an_edited_caption_is_noticed(comfy, tmp_path):
    graph = chain(tmp_path, "") | {"train": ("PreviewAny", {"source": ["cut", 1]})}
    for text in ("first", "later"):
        write(tmp_path, {"a.png": IMAGE, "a.txt": text})
        assert f"    {text}  [" in comfy.run(graph)["train"]["text"][0]


def test_links_equal_one_run_and_only_a_changed_one_trains_again(comfy, data):
    graph = chain(data, "first", steps=2)
    first = graph["train"][1]
    graph["apart"] = ("TagloomTrainSettings", {"save_every": 3, "settings": ["settings", 0]})
    graph["whole"] = ("TagloomTrainStep", first | {"name": "whole", "steps": 4, "settings": ["apart", 0]})
    graph["second"] = ("TagloomTrainStep", second := first | {"name": "second", "state": ["train", 0]})
    graph["untouched"] = ("TagloomTrainSettings", {"resolution": 0, "keep_states": 3})
    second["settings"] = ["untouched", 0]
    comfy.run(graph)
    assert same_tensors(*(trained_weights(comfy.run_named(name)) for name in ("second", "whole")))
    before = models_written(comfy)
    comfy.run(graph)
    comfy.forget()
    comfy.run(chain(data, "between", steps=1) | {"train": ("PreviewAny", {"source": ["cut", 1]})})
    comfy.run(graph)
    assert before == models_written(comfy)
    second |= {"steps": 1, "captions": ["load", 0]}
    comfy.run(graph)
    assert before.items() < models_written(comfy).items()
    assert [trained_steps(comfy.run_named(name)) for name in ("first", "second", "second-2")] == [[1, 2], [3, 4], [3]]
    assert {"second.safetensors", "second-2.safetensors"} < set(comfy.call("/models/loras"))


def test_a_run_goes_on_is_reused_and_puts_back_what_was_moved_away(comfy, data):
    graph = chain(data, "kept", steps=2) | {"own": ("TagloomLoadState", {"state": ["train", 0], "strength": 1})}
    graph["size"] = ("PreviewAny", {"source": ["own", 3]})
    run = comfy.run_named("kept")
    comfy.run(graph)
    graph["train"][1]["steps"] = 3
    comfy.run(graph)
    graph["train"][1]["name"] = "renamed"
    graph["samples"][1]["sample_prompts"] = "another prompt"
    assert comfy.run(graph)["train"]["tagloom"][0]["pictures"][0]["title"] == "Step 3: another prompt"
    assert trained_steps(run) == [1, 2, 3]
    assert not comfy.run_named("renamed").exists()
    (lora := comfy.base / "models" / "loras" / "renamed.safetensors").unlink()
    comfy.run(graph)
    assert lora.read_bytes() == run.result.read_bytes()
    shutil.rmtree(run.folder)
    graph["own"][1]["strength"] = 0.5
    comfy.run(graph)
    assert trained_steps(comfy.run_named("renamed")) == [1, 2, 3]


def test_four_cancels_leave_nothing_behind_and_the_same_graph_goes_on(comfy, data):
    graph, run, before = (
        chain(data, "cancelled", steps=40),
        comfy.run_named("cancelled"),
        comfy.picture("sd15.safetensors"),
    )
    for _ in range(4):
        done, job = len(EventReader(run.events).read().losses), comfy.queue(graph)
        wait_for(lambda done=done: len(EventReader(run.events).read().losses) > done, 300)
        comfy.call("/interrupt", {"prompt_id": job})
        wait_for(lambda: not comfy.workers(), 15)
        assert comfy.wait(job)["status"]["messages"][-1][0] == "execution_interrupted"
        assert done < run.latest_state().step < 40
    comfy.run(graph)
    assert trained_steps(run) == list(range(1, 41))
    assert (comfy.picture("sd15.safetensors") == before).all()


def test_a_dead_worker_fails_the_node(comfy, data):
    job = comfy.queue(chain(data, "killed", steps=1000))
    wait_for(comfy.workers)[0].kill()
    assert "The worker died" in comfy.error(job)


@pytest.mark.parametrize("name", ["../../escape", "/tmp/escape", "C:escape", "a\\b", ".."])
def test_a_name_cannot_leave_the_hosts_folders(comfy, data, name):
    before = sorted(comfy.base.glob("*/*/*"))
    assert "cannot name a file" in comfy.error(comfy.queue(chain(data, name)))
    assert sorted(comfy.base.glob("*/*/*")) == before


def test_no_worker_outlives_a_killed_host_and_the_graph_goes_on_after_a_restart(comfy, data):
    graph, run = chain(data, "restarted", steps=20), comfy.run_named("restarted")
    comfy.queue(graph)
    wait_for(lambda: EventReader(run.events).read().losses, 300)
    (worker,) = comfy.workers()
    comfy.kill()
    try:
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 15)
    finally:
        (comfy.base / "custom_nodes" / "tag-loom").rename(comfy.base / "custom_nodes" / "tag-loom (a copy)")
        comfy.start()
    assert b"registerExtension" in comfy.fetch("/extensions/tagloom/tagloom.js")
    assert 0 < run.latest_state().step < 20
    comfy.run(graph)
    assert trained_steps(run) == list(range(1, 21))


def test_previews_count_the_tokens_of_the_model_that_the_captions_lead_to(comfy, tmp_path, tagloom):
    write_blank_model(tmp_path / "flux", "flux", blank_configs("flux", tiny=True))
    flux = separate_files("flux", tmp_path / "flux", tmp_path)["model"]
    flux = flux.rename(comfy.base / "models" / "diffusion_models" / "tiny.safetensors")
    data = write(tmp_path / "data", {"a.png": IMAGE, "a.txt": ", ".join(f"tag number {n}" for n in range(40))})
    graph, shown = chain(data, "unused"), []
    graph["cut"][1]["max_tokens"] = 0
    choices = {"image_number": 1, "name_contains": "", "first_epoch": 0, "epochs": 1}
    graph["preview"] = ("TagloomPreviewCaptions", {"captions": ["cut", 0]} | choices)
    for model in (comfy.checkpoint("sd15"), flux, comfy.checkpoint("sd15")):  # a cached preview must not be reused
        graph["train"][1]["checkpoint"] = model.name
        outputs = comfy.run(graph, only=["preview"])
        shown.append(outputs["preview"]["tagloom"][0]["draws"][0]["caption"])
        flags = (
            "--json",
            "--shuffle_tags",
            "--keep_tags",
            1,
            "--model",
            model,
            "--max_tokens",
            511 if model == flux else 75,
        )
        assert shown[-1] == tagloom("captions", data, *flags).records[0]["caption"]
    assert len(shown[0]) < len(shown[1])

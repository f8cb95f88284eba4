"""The many forms in which the same model is stored: each must train and export as the plain one does."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from flow_files import kohya_lora, separate_files
from kit import (
    blank_configs,
    gap,
    loaded,
    make_job,
    make_run,
    ready,
    same_tensors,
    train_here,
    weights_of,
    write,
    write_blank_model,
)
from safetensors.torch import load_file, save_file
from stored_forms import LAYOUTS, half_converted, quantised

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import open_model
from tagloom.engine.runs.reusing import trains_alike
from tagloom.engine.settings.prompts import SamplePrompt
from tagloom.engine.training.outputs.samples import draw_samples, starting_noise
from tagloom.engine.training.starting import load

CPU = torch.device("cpu")
HAS_ANIMA = hasattr(diffusers, "AnimaTextConditioner")
FLOW_FAMILIES = [
    "flux",
    pytest.param("anima", marks=pytest.mark.skipif(not HAS_ANIMA, reason="needs a newer diffusers")),
]
UNET = "model.diffusion_model."
VAE = "first_stage_model."
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    return write(tmp_path_factory.mktemp("photo"), {"a.png": (128, 128), "a.txt": "a cat"})


@pytest.fixture(scope="module")
def sdxl(models, tmp_path_factory):
    """A single file's tensors."""
    path = tmp_path_factory.mktemp("sdxl") / "sdxl.safetensors"
    loaded(models["sdxl"]).export(path, {}, {})
    return load_file(path)


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    """For each family its folder, and the settings for its separate files."""
    found = {}
    for name in ("flux", "schnell", "anima") if HAS_ANIMA else ("flux", "schnell"):
        root = tmp_path_factory.mktemp(name)
        family = name.replace("schnell", "flux")
        configs = blank_configs(family, tiny=True)
        if name == "schnell":
            configs["transformer"]["guidance_embeds"] = False
        write_blank_model(root / name, family, configs)
        files = separate_files(family, root / name, root) | {"resolution": 128}
        found[name] = SimpleNamespace(folder=root / name, files=files)
    return found


def saved(path, tensors, metadata=None):
    save_file(tensors, path.with_suffix(".safetensors"), metadata or None)
    return path.with_suffix(".safetensors")


def planned(photo, model, **settings):
    job = make_job(photo, model, **settings)
    opened = open_model(job.checkpoint, job.settings)
    opened.load_denoiser(CPU, torch.float32)
    opened.load_text_encoders(CPU, torch.float32)
    return opened


def exported(model, folder):
    model.export(folder / "exported.safetensors", weights_of(model), {})
    return load_file(folder / "exported.safetensors")


def as_older_run(run):
    """Its header as the releases wrote it that knew nothing of scales or schnell."""
    header = run.header()
    older = ("path", "name", "family", "resolution", "text_layers", "configs", "pickle", "tokenizer", "places")
    header["checkpoint"] = {name: header["checkpoint"][name] for name in older}
    (run.folder / "run.json").write_text(json.dumps(header))
    header["checkpoint_digest"] = run.checkpoint().digest()
    (run.folder / "run.json").write_text(json.dumps(header))
    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sdxl_in_8_bits_loads_with_its_scales_and_exports_without(tmp_path, photo, sdxl, layout):
    stored, metadata, meant = quantised(sdxl, layout)  # the UNet and OpenCLIP
    model = planned(photo, saved(tmp_path / "narrow", stored, metadata))
    torch.testing.assert_close(weights_of(model), weights_of(loaded(saved(tmp_path / "plain", meant))))
    model.export(tmp_path / "out.safetensors", {"denoiser": model.denoiser.state_dict()}, {})
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), meant, check_dtype=False, atol=1e-4, rtol=1e-3)


def test_a_folder_in_8_bits_loads_with_its_scales(tmp_path, photo, models, sdxl):
    folder = shutil.copytree(models["sdxl"], tmp_path / "model")
    stored, _, meant = quantised(load_file(models["sdxl"] / "unet" / DIFFUSERS_FILE), "fp8")
    save_file(stored, folder / "unet" / DIFFUSERS_FILE)
    model = planned(photo, folder)
    torch.testing.assert_close(dict(model.denoiser.state_dict()), meant)
    assert exported(model, tmp_path).keys() == sdxl.keys()


@pytest.mark.parametrize("layout", ["int8 by rows", "convrot in metadata"])
def test_flux_in_8_bits_loads_with_the_scales_of_its_stacked_layers(tmp_path, photo, flow, layout):
    files = flow["flux"].files
    stored, metadata, meant = quantised(load_file(files["model"]), layout)
    prefixed = {UNET + key: tensor for key, tensor in stored.items()}  # while the metadata names layers without it
    narrow = planned(photo, **files | {"model": saved(tmp_path / "narrow", prefixed, metadata)})
    plain = planned(photo, **files | {"model": saved(tmp_path / "plain", meant)})
    torch.testing.assert_close(weights_of(narrow), weights_of(plain))


def test_a_run_that_began_without_the_scales_is_neither_resumed_nor_reused(tmp_path, photo, sdxl):
    path = saved(tmp_path / "narrow", quantised(sdxl, "old fp8", UNET)[0])
    run = as_older_run(make_run(tmp_path / "run", photo, path, resolution=64))
    assert not trains_alike(run, make_job(photo, path, resolution=64))
    with pytest.raises(TagloomError, match="without this model's 8-bit scales"):
        train_here(run)


ODDITIES = {
    "to_q": half_converted,
    "a stray LoRA": lambda tensors: tensors | {"lora_te_text_model_mlp_fc1.lora_up.weight": torch.ones(4, 2)},
    "SD 1's position_ids": lambda tensors: (
        tensors | {"cond_stage_model.transformer.text_model.embeddings.position_ids": torch.arange(77)[None]}
    ),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_merged_checkpoints_oddities_change_nothing(tmp_path, photo, sdxl, oddity):
    odd = ODDITIES[oddity](sdxl)
    assert odd.keys() != sdxl.keys()
    model = planned(photo, saved(tmp_path / "odd", odd))
    assert model.autoencoder_digest() == loaded(saved(tmp_path / "plain", sdxl)).autoencoder_digest()
    result = exported(model, tmp_path)
    assert same_tensors({key: tensor for key, tensor in result.items() if "cond_stage" not in key}, sdxl)


@pytest.mark.parametrize("names", ["original", "diffusers"])
@pytest.mark.parametrize("base", ["without a VAE", "with a VAE", "a folder"])
def test_vae_file_gives_sd_its_vae(tmp_path, photo, models, sdxl, base, names):
    torch.manual_seed(1)
    config = diffusers.AutoencoderKL.load_config(models["sdxl"] / "vae")
    original = {key: tensor + 0.02 * torch.randn_like(tensor) for key, tensor in sdxl.items() if key.startswith(VAE)}
    vae = diffusers.AutoencoderKL.from_config(config)
    vae.load_state_dict(convert_ldm_vae_checkpoint(original, config))
    alone = {key.removeprefix(VAE): tensor for key, tensor in original.items()} | {"loss.logvar": torch.zeros(())}
    vae_file = saved(tmp_path / "vae", alone if names == "original" else vae.state_dict())
    kept = {key: tensor for key, tensor in sdxl.items() if base == "with a VAE" or key not in original}
    path = models["sdxl"] if base == "a folder" else saved(tmp_path / "base", kept)
    model = planned(photo, path, vae_file=vae_file)
    pixels = torch.rand(1, 3, 32, 32)
    expected = vae.encode(pixels).latent_dist.mean * 0.13025
    torch.testing.assert_close(model.load_autoencoder(CPU).encode(pixels)[0], expected)
    assert model.autoencoder_digest() != loaded(models["sdxl"]).autoencoder_digest()
    assert same_tensors(exported(model, tmp_path), sdxl | original)


def test_sd_without_a_fitting_vae_is_told_to_name_one(tmp_path, photo, sdxl, flow):
    path = saved(tmp_path / "base", {key: tensor for key, tensor in sdxl.items() if not key.startswith(VAE)})
    with pytest.raises(TagloomError, match=r"holds no VAE\. Set vae_file"):
        make_job(photo, path)
    with pytest.raises(TagloomError, match="not this model's VAE"):
        make_job(photo, path, vae_file=flow["flux"].files["vae_file"])


@pytest.mark.parametrize("form", ["saved by ComfyUI", "transformer", "vae", "text encoders"])
def test_flux_files_under_other_names_are_the_same_model(tmp_path, photo, flow, form):
    folder = flow["flux"].folder
    files = flow["flux"].files
    original = load_file(files["model"])
    respelt = {UNET + key.replace("_norm.scale", "_norm.weight"): tensor for key, tensor in original.items()}
    clip = {key.removeprefix("text_model."): tensor for key, tensor in load_file(files["clip_file"]).items()}
    t5 = load_file(files["text_encoder_file"])
    t5["encoder.embed_tokens.weight"] = t5.pop("shared.weight")
    changes = {
        "saved by ComfyUI": {"model": saved(tmp_path / "comfy", respelt)},
        "transformer": {"model": folder / "transformer" / DIFFUSERS_FILE},
        "vae": {"vae_file": folder / "vae" / DIFFUSERS_FILE},
        "text encoders": {"clip_file": saved(tmp_path / "clip", clip), "text_encoder_file": saved(tmp_path / "t5", t5)},
    }
    model = planned(photo, **files | changes[form])
    plain = planned(photo, **files)
    assert model.checkpoint.configs == plain.checkpoint.configs
    assert model.autoencoder_digest() == plain.autoencoder_digest()
    assert all(same_tensors(weights_of(model)[part], weights_of(plain)[part]) for part in model.text_encoders)
    assert same_tensors(exported(model, tmp_path), original)


def predicted(trainer, batch):
    with trainer.predictor.evaluating():
        return trainer.predictor.predict(batch.noise, torch.tensor([0.4]), trainer.predictor.encode(batch.tokens))


@pytest.mark.parametrize("family", FLOW_FAMILIES)
def test_a_kohya_lora_of_every_layer_is_the_start_of_a_run(tmp_path, photo, flow, family):
    files = flow[family].files
    lora, merged = kohya_lora(files["model"])
    merged_trainer, (batch, *_) = ready(make_job(photo, **files | {"model": saved(tmp_path / "merged", merged)}))
    expected = predicted(merged_trainer, batch)
    assert gap(predicted(ready(make_job(photo, **files))[0], batch), expected) > 0.1
    run = make_run(tmp_path / "run", photo, **files, initial_lora=saved(tmp_path / "lora", lora), steps=2)
    assert gap(predicted(ready(run.job())[0], batch), expected) < 1e-4
    # The added layers outlive the file, and come out under names that can start a run again.
    train_here(run, stop_after=1)
    (tmp_path / "lora.safetensors").unlink()
    train_here(run)
    trained = predicted(load(run.job(), run.latest_state(), Mock())[0], batch)
    assert gap(predicted(ready(make_job(photo, **files, initial_lora=run.result))[0], batch), trained) < 2e-3
    chained = make_job(photo, **files, start=run.latest_state())
    assert predicted(load(chained, run.latest_state(), Mock())[0], batch).equal(trained)


@pytest.mark.parametrize("name", ["transformer.{}.lora_{}.weight", "base_model.model.{}.lora_{}.default.weight"])
def test_a_peft_lora_with_modulation_layers_is_the_start_of_a_run(tmp_path, photo, flow, name):
    torch.manual_seed(0)
    folder = shutil.copytree(flow["flux"].folder, tmp_path / "merged")
    weights = load_file(flow["flux"].folder / "transformer" / DIFFUSERS_FILE)
    lora = {}
    for path in ("transformer_blocks.0.norm1.linear", "single_transformer_blocks.1.attn.to_k", "norm_out.linear"):
        outputs, inputs = weights[f"{path}.weight"].shape
        down = lora[name.format(path, "A")] = torch.randn(2, inputs) / 8
        up = lora[name.format(path, "B")] = torch.randn(outputs, 2)
        weights[f"{path}.weight"] = weights[f"{path}.weight"] + up @ down
    save_file(weights, folder / "transformer" / DIFFUSERS_FILE)
    merged, (batch, *_) = ready(make_job(photo, folder, resolution=128))
    job = make_job(photo, flow["flux"].folder, resolution=128, initial_lora=saved(tmp_path / "lora", lora))
    assert gap(predicted(ready(job)[0], batch), predicted(merged, batch)) < 1e-4


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1", "adapts a text encoder too"),
        ("lora_unet_double_blocks_7_img_attn_qkv", "double_blocks_7_img_attn_qkv does not fit"),
        ("lora_unet_double_blocks_0_img_attn_qkv", "double_blocks_0_img_attn_qkv does not fit"),
    ],
)
def test_no_layer_of_an_initial_lora_is_dropped(tmp_path, photo, flow, layer, words):
    lora = {f"{layer}.lora_down.weight": torch.ones(2, 64), f"{layer}.lora_up.weight": torch.ones(500, 2)}
    with pytest.raises(TagloomError, match=words):
        ready(make_job(photo, **flow["flux"].files, initial_lora=saved(tmp_path / "lora", lora)))


def test_schnell_draws_as_diffusers_does_with_its_published_settings(photo, flow):
    job = make_job(photo, flow["schnell"].folder, resolution=128, samples=True, sample_steps=3)
    trainer, (batch, *_) = ready(job)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0)
    pipeline = diffusers.FluxPipeline.from_pretrained(flow["schnell"].folder, scheduler=scheduler)
    pipeline.maybe_convert_prompt = lambda prompt, _: prompt  # textual inversion, which an old transformers breaks
    states = pipeline.encode_prompt("a cat", None, max_sequence_length=256)[0]
    torch.testing.assert_close(trainer.predictor.encode(batch.tokens)["states"], states, atol=1e-4, rtol=1e-4)
    noise = starting_noise(trainer.predictor, 0, 0)
    options = {"height": 128, "width": 128, "num_inference_steps": 3, "guidance_scale": 0, "max_sequence_length": 256}
    (theirs,) = pipeline("a cat", latents=pipeline._pack_latents(noise, *noise.shape), **options).images
    (ours,) = draw_samples(trainer.predictor, [SamplePrompt("a cat")], job.captions)
    assert np.abs(np.array(ours, int) - np.array(theirs, int)).max() <= 1


def test_schnells_captions_are_cut_to_what_it_reads(tmp_path, flow):
    data = write(tmp_path, {"a.png": (128, 128), "a.txt": ", ".join(["cat"] * 400)})
    (draw,) = make_job(data, **flow["schnell"].files).captions.preview()
    assert draw.tokens == 255
    with pytest.raises(TagloomError, match="max_tokens cannot be '256'"):
        make_job(data, **flow["schnell"].files, max_tokens=256)


def test_an_older_schnell_run_keeps_512_tokens_even_when_its_model_has_moved(tmp_path, photo, flow):
    run = as_older_run(make_run(tmp_path / "run", photo, flow["schnell"].folder, resolution=128))
    trainer, (batch, *_) = ready(run.job())
    assert trainer.predictor.encode(batch.tokens)["states"].shape[1] == 512
    found = make_job(photo, shutil.copytree(flow["schnell"].folder, tmp_path / "moved")).checkpoint
    moved = run.checkpoint().moved_to(found)
    assert (moved.path, moved.variant, moved.digest()) == (found.path, "", run.job().checkpoint_digest)


IGNORED = [
    *(("sd15", {name: "x.safetensors"}) for name in ("clip_file", "text_encoder_file")),
    ("sd15", {"timestep_shift": 2}),
    ("sd15", {"timestep_sampling": "uniform"}),
    ("sd15", {"timestep_shift": 2}),
    ("sd15", {"zero_terminal_snr": True}),
    ("sd2", {"zero_terminal_snr": True, "prediction": "epsilon"}),
    ("sd15", {"sample_negative": "blurry", "sample_cfg": 1}),
    ("flux", {"train_text_encoder": True}),
    ("flux", {"clip_skip": 2}),
    ("flux", {"prediction": "epsilon"}),
    ("flux", {"zero_terminal_snr": True}),
    ("flux", {"min_snr_gamma": 5}),
    ("flux", {"conv_rank": 4}),
    ("flux", {"train_norms": True}),
    ("flux", {"sample_negative": "blurry"}),
    ("schnell", {"sample_negative": "blurry"}),
    ("schnell", {"sample_cfg": 3.5}),
    pytest.param("anima", {"clip_file": "x.safetensors"}, marks=FLOW_FAMILIES[1].marks),
]


@pytest.mark.parametrize(("family", "settings"), IGNORED, ids=str)
def test_a_setting_that_the_model_would_ignore_is_refused_by_name(photo, models, flow, family, settings):
    with pytest.raises(TagloomError, match=next(iter(settings))):
        make_job(photo, models.get(family) or flow[family].folder, **settings)

import shutil

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from kit import SD_FAMILIES, blank_configs, caption, loaded, same_tensors, tokens, weights_of
from safetensors.torch import load_file, save_file
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.families.sd.layout import describe_file
from tagloom.engine.families.sd.single_file import _placed
from tagloom.engine.families.sd.variants import part_prefix
from tagloom.engine.families.table import open_model
from tagloom.engine.model_files.finder import find_checkpoint
from tagloom.engine.settings import TrainSettings

CPU = torch.device("cpu")


def predict(model, ids):
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)).expand(len(ids), -1, -1, -1)
    return model.predict(
        latents, torch.full((len(ids),), 500), model.encode_text(ids) | {"geometry": torch.ones(len(ids), 6)}
    )


@pytest.fixture(scope="module")
def files(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for family, path in models.items():
        loaded(path).export(folder / f"{family}.safetensors", {}, {})
    return {family: folder / f"{family}.safetensors" for family in models}


@pytest.mark.parametrize(
    ("family", "clip_skip"), [("sd15", 1), ("sd15", 2), ("sd2", 1), ("sd2", 3), ("sdxl", 1), ("sdxl", 3)]
)
def test_conditioning_equals_transformers(models, family, clip_skip):
    words = [320, 1125, 539, 320, 2368]
    ours = loaded(models[family], clip_skip=clip_skip).encode_text(tokens(caption("a photo of a cat"), caption("")))

    def theirs(kind, part, pad):
        ids = torch.tensor([[49406, *row, 49407, *[pad] * (75 - len(row))] for row in (words, [])])
        network = kind.from_pretrained(models[family] / part)
        return network(ids, output_hidden_states=True), getattr(network, "text_model", network).final_layer_norm

    first, norm = theirs(CLIPTextModel, "text_encoder", 0 if family == "sd2" else 49407)
    if family == "sdxl":
        second, _ = theirs(CLIPTextModelWithProjection, "text_encoder_2", 0)
        states = [output.hidden_states[-max(clip_skip, 2)] for output in (first, second)]
        expected = {"states": torch.cat(states, dim=-1), "pooled": second.text_embeds}
    else:  # SD 2's folder already lacks the last layer
        expected = {"states": norm(first.hidden_states[-max(clip_skip - (family == "sd2"), 1)])}
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", SD_FAMILIES)
def test_unfilled_chunks_change_nothing_and_filled_ones_do(models, family):
    model, short, long = loaded(models[family]), caption("a cat"), caption("a cat", *["red hat"] * 40)
    wide, narrow = predict(model, tokens(short, long, max_tokens=225)), predict(model, tokens(short, long))
    torch.testing.assert_close(wide[0], narrow[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(wide[1], predict(model, tokens(long, max_tokens=150))[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(wide[1], narrow[1], atol=1e-3)


@pytest.mark.parametrize("family", SD_FAMILIES)
def test_a_single_file_is_the_same_model_as_its_folder(models, files, family):
    folder, file = loaded(models[family]), loaded(files[family])
    assert file.checkpoint.family == family
    assert not any(weight.requires_grad for weight in file.denoiser.parameters())
    assert file.schedule["prediction_type"] == folder.schedule["prediction_type"]
    assert file.autoencoder_digest() == folder.autoencoder_digest()
    assert predict(file, tokens(caption("a cat"))).equal(predict(folder, tokens(caption("a cat"))))


@pytest.mark.parametrize("family", SD_FAMILIES)
def test_diffusers_converts_our_single_file_back_to_the_same_weights(models, files, family):
    from diffusers.loaders import single_file_utils as convert

    for part, kind, converter in (
        ("unet", UNet2DConditionModel, convert.convert_ldm_unet_checkpoint),
        ("vae", AutoencoderKL, convert.convert_ldm_vae_checkpoint),
    ):
        original = kind.from_pretrained(models[family] / part)
        assert same_tensors(converter(load_file(files[family]), original.config), original.state_dict())


@pytest.mark.parametrize(
    ("family", "millions", "known"),
    [
        ("sd15", 859.5, {"model.diffusion_model.output_blocks.2.1.conv.weight": [1280, 1280, 3, 3]}),
        ("sd2", 865.9, {"cond_stage_model.model.transformer.resblocks.21.attn.in_proj_weight": [3072, 1024]}),
        ("sdxl", 2567.5, {"model.diffusion_model.label_emb.0.0.weight": [1280, 2816]}),
    ],
)
def test_real_sizes_are_read_back_from_the_shapes(tmp_path, family, millions, known):
    configs = blank_configs(family, tiny=False)
    checkpoint = Checkpoint("", "", family, 0, 0, configs)
    model = open_model(checkpoint, TrainSettings())
    assert round(sum(weight.numel() for weight in model.denoiser.parameters()) / 1e6, 1) == millions
    networks = {"unet": model.denoiser, "vae": model._vae, **model.text_encoders}
    shapes = {
        part_prefix(family, part) + key: list(tensor.shape)
        for part, network in networks.items()
        for key, tensor in _placed(checkpoint, part, network.state_dict()).items()
    }
    assert shapes.items() >= known.items()
    found = describe_file(tmp_path / "model.safetensors", shapes, {})
    assert found.configs["unet"].items() <= configs["unet"].items()
    assert found.configs["vae"] == configs["vae"]
    # The numbers of UNet modules that kohya's LoRA adapts.
    assert len(model.lora_targets(text=False)) == (722 if family == "sdxl" else 192)


@pytest.mark.parametrize("family", SD_FAMILIES)
def test_an_untrained_round_trip_is_identical(tmp_path, files, family):
    original = {key: tensor.half() for key, tensor in load_file(files[family]).items()}
    original |= {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0), "alphas_cumprod": torch.rand(1000)}
    save_file(original, tmp_path / "in.safetensors")
    model = loaded(tmp_path / "in.safetensors")
    assert (model.schedule["prediction_type"], model.schedule["rescale_betas_zero_snr"]) == ("v_prediction", True)
    model.export(tmp_path / "out.safetensors", weights_of(model), {})
    assert same_tensors(load_file(tmp_path / "out.safetensors"), original)


def test_an_override_of_the_prediction_reaches_the_markers(tmp_path, files):
    loaded(files["sdxl"], prediction="v_prediction").export(tmp_path / "v.safetensors", {}, {})
    assert "v_pred" in load_file(tmp_path / "v.safetensors")
    loaded(tmp_path / "v.safetensors", prediction="epsilon").export(tmp_path / "e.safetensors", {}, {})
    assert same_tensors(load_file(tmp_path / "e.safetensors"), load_file(files["sdxl"]))


def test_a_webuis_yaml_beside_the_file_tells_v_prediction(tmp_path, files):
    shutil.copy(files["sd15"], tmp_path / "m.safetensors")
    (tmp_path / "m.yaml").write_text('model:\n  params:\n    parameterization: "v"\n')
    assert loaded(tmp_path / "m.safetensors").schedule["prediction_type"] == "v_prediction"


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [("sd15", "transformer.text_model.", "transformer."), ("sdxl", "text_projection", "text_projection.weight")],
)
def test_other_spellings_of_keys_load_and_export_in_the_usual_one(tmp_path, files, family, old, new):
    stored = load_file(files[family])
    other = {k.replace(old, new): t.T.contiguous() if k.endswith("text_projection") else t for k, t in stored.items()}
    assert other.keys() != stored.keys()
    save_file(other, tmp_path / "in.safetensors")
    model = loaded(tmp_path / "in.safetensors")
    assert predict(model, tokens(caption("a cat"))).equal(predict(loaded(files[family]), tokens(caption("a cat"))))
    model.export(tmp_path / "out.safetensors", weights_of(model), {})
    assert same_tensors(load_file(tmp_path / "out.safetensors"), stored)


def test_latents_equal_diffusers(models, files):
    pixels = torch.rand(1, 3, 64, 48) * 2 - 1
    expected = AutoencoderKL.from_pretrained(models["sdxl"] / "vae").encode(pixels).latent_dist
    ours = loaded(files["sdxl"]).load_autoencoder(CPU).encode(pixels)
    torch.testing.assert_close(ours, (expected.mean * 0.13025, expected.std * 0.13025))


def test_a_hub_name_is_taken_from_the_hubs_cache(tmp_path, models, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(models["sdxl"], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    weights = repository / "snapshots" / commit / "unet" / "diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".fp16.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert loaded("someone/tiny").checkpoint.name == "someone/tiny"
    with pytest.raises(TagloomError, match="Check the name"):
        find_checkpoint("someone/else")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {k: v for k, v in t.items() if "diffusion_model" in k}, "lacks the text encoder"),
        (lambda t: {k: v for k, v in t.items() if "first_stage" in k}, "not a checkpoint"),
        (lambda t: {"lora_unet_x.lora_up.weight": torch.ones(1)}, "a LoRA"),
        (lambda t: t | {"model.diffusion_model.input_blocks.0.0.weight": torch.ones(32, 9, 3, 3)}, "inpainting"),
    ],
)
def test_other_files_are_told_apart_by_their_header(tmp_path, files, change, words):
    save_file(change(load_file(files["sd15"])), tmp_path / "m.safetensors")
    with pytest.raises(TagloomError, match=words):
        find_checkpoint(str(tmp_path / "m.safetensors"))


def test_a_missing_tensor_is_named(tmp_path, files):
    tensors = load_file(files["sd15"])
    del tensors["model.diffusion_model.out.2.bias"]
    save_file(tensors, tmp_path / "m.safetensors")
    with pytest.raises(TagloomError, match=r"out\.2\.bias"):
        loaded(tmp_path / "m.safetensors")

"""FLUX.1 and Anima against diffusers' own pipelines, loaders and converters."""

import hashlib
import json
import math
from statistics import NormalDist
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
import transformers
from flow_files import separate_files
from hypothesis import given
from hypothesis import strategies as st
from kit import (
    blank_configs,
    caption,
    caption_set,
    loaded,
    loss_of,
    make_job,
    make_run,
    original_shapes,
    ready,
    same_tensors,
    train_here,
    write_blank_model,
)
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tagloom.engine.captions.tokenizer import qwen_tokenizer, qwen_vocabulary
from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import family_of
from tagloom.engine.model_files.finder import find_checkpoint
from tagloom.engine.runs.account import Account
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.prompts import SamplePrompt
from tagloom.engine.training.data.batches import tokenize
from tagloom.engine.training.objectives import make_objective
from tagloom.engine.training.outputs.samples import draw_samples, starting_noise
from tagloom.engine.training.starting import load
from tagloom.engine.weights.eight_bit import EIGHT_BIT
from tagloom.engine.weights.storage import QuantisedLinear

HAS_ANIMA = hasattr(diffusers, "AnimaTextConditioner")
NEEDS_ANIMA = pytest.mark.skipif(not HAS_ANIMA, reason="needs a newer diffusers")
FAMILIES = ["flux", pytest.param("anima", marks=NEEDS_ANIMA)]
CPU, SMALL = torch.device("cpu"), {"resolution": 128}
PROMPTS = ["a photo of a tram, 1girl, @artist (x), 猫 ^_^", ""]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("flow")
    for family in ("flux", "anima")[: 1 + HAS_ANIMA]:
        write_blank_model(root / family, family, blank_configs(family, tiny=True))
    return {family: root / family for family in ("flux", "anima")}


@pytest.fixture(autouse=True)
def resizing(monkeypatch):
    """diffusers resizes Anima's padding mask of zeros with torchvision, which need not be installed."""
    if HAS_ANIMA:
        stand_in = SimpleNamespace(resize=lambda mask, size, **_: functional.interpolate(mask, size))
        transforms = SimpleNamespace(functional=stand_in, InterpolationMode=SimpleNamespace(NEAREST=None))
        monkeypatch.setattr(diffusers.models.transformers.transformer_cosmos, "transforms", transforms, raising=False)


def pipeline_of(family, folder):
    if family == "flux":
        return diffusers.FluxPipeline.from_pretrained(folder)
    pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
    kinds = {
        "transformer": diffusers.CosmosTransformer3DModel,
        "text_conditioner": diffusers.AnimaTextConditioner,
        "vae": diffusers.AutoencoderKLQwenImage,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler,
        "text_encoder": transformers.Qwen3Model,
        "tokenizer": transformers.Qwen2Tokenizer,
        "t5_tokenizer": transformers.T5TokenizerFast,
    }
    pipeline.update_components(**{part: kind.from_pretrained(folder / part) for part, kind in kinds.items()})
    return pipeline


def their_picture(family, pipeline, prompt, noise):
    options = {"prompt": prompt, "height": 128, "width": 128, "num_inference_steps": 3}
    if family == "flux":
        return pipeline(latents=pipeline._pack_latents(noise, *noise.shape), guidance_scale=4, **options).images[0]
    return pipeline(latents=noise[:, :, None], negative_prompt="", output="images", **options)[0]


@pytest.mark.skipif(not diffusers.utils.USE_PEFT_BACKEND, reason="this diffusers and transformers load no LoRA")
@pytest.mark.parametrize("family", FAMILIES)
def test_diffusers_loads_our_lora_and_draws_our_picture(tmp_path, data, folders, family):
    options = SMALL | {"alpha": 2, "learning_rate": 0.03, "warmup_steps": 0, "sample_steps": 3, "sample_cfg": 4}
    options["samples"] = True
    run, pipeline = (
        train_here(make_run(tmp_path / "run", data, folders[family], **options)),
        pipeline_of(family, folders[family]),
    )
    trainer = load(run.job(), run.latest_state(), SimpleNamespace(count=print, note=print))[0]
    noises = [starting_noise(trainer.predictor, 0, number) for number in range(2)]
    before = np.array(their_picture(family, pipeline, PROMPTS[0], noises[0]), int)
    pipeline.load_lora_weights(run.folder, weight_name=run.result.name)
    adapted = [module for module in pipeline.transformer.modules() if hasattr(module, "lora_A")]
    assert 2 * len(adapted) == len(load_file(run.result))
    pictures = [
        np.array(picture, int)
        for picture in draw_samples(trainer.predictor, list(map(SamplePrompt, PROMPTS)), run.job().captions)
    ]
    for ours, prompt, noise in zip(pictures, PROMPTS, noises, strict=True):
        assert np.abs(ours - np.array(their_picture(family, pipeline, prompt, noise))).max() <= 1
    assert np.abs(pictures[0] - before).max() > 3
    # The picture passes through a random VAE, so compare the prediction too.
    text = trainer.predictor.encode(
        tokenize(trainer.predictor.model, *(lambda s: (s, s.once()))(caption_set([caption("a cat")], tokenizer="t5")))[
            0
        ]
    )
    with trainer.predictor.evaluating():
        ours = trainer.predictor.predict(noises[0], time := torch.tensor([0.4]), text)
        if family == "flux":
            states, pooled, ids = pipeline.encode_prompt("a cat", None)
            packed, places = (
                pipeline._pack_latents(noises[0], *noises[0].shape),
                torch.cartesian_prod(*map(torch.arange, (1.0, 8.0, 8.0))),
            )
            theirs = pipeline.transformer(packed, states, pooled, time, places, ids, torch.ones(1)).sample
            ours = pipeline._pack_latents(ours, *ours.shape)
        else:
            states = pipeline.text_encoder(**pipeline.tokenizer("a cat", return_tensors="pt"))[0]
            states = pipeline.text_conditioner(states, pipeline.t5_tokenizer("a cat", return_tensors="pt").input_ids)
            theirs = pipeline.transformer(
                noises[0][:, :, None], time, states, padding_mask=torch.zeros(1, 1, 8, 8)
            ).sample[:, :, 0]
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_latents_equal_diffusers(folders, family):
    pixels, vae = torch.rand(1, 3, 32, 48) * 2 - 1, pipeline_of(family, folders[family]).vae
    if family == "flux":
        expected = (vae.encode(pixels).latent_dist.mean - 0.1159) * 0.3611
    else:
        mean, spread = (torch.tensor(vae.config[name])[:, None, None] for name in ("latents_mean", "latents_std"))
        expected = (vae.encode(pixels[:, :, None]).latent_dist.mean[:, :, 0] - mean) / spread
    torch.testing.assert_close(loaded(folders[family]).load_autoencoder(CPU).encode(pixels)[0], expected)


@pytest.fixture(scope="module")
def tokenizers(folders):
    found = {
        "flux": (
            transformers.T5TokenizerFast.from_pretrained(folders["flux"] / "tokenizer_2"),
            transformers.CLIPTokenizerFast.from_pretrained(folders["flux"] / "tokenizer"),
        )
    }
    if HAS_ANIMA:
        found["anima"] = found["flux"][0], transformers.Qwen2Tokenizer.from_pretrained(folders["anima"] / "tokenizer")
    return {family: (loaded(folders[family]), *pair) for family, pair in found.items()}


PIECES = st.sampled_from(
    [
        "cat",
        "long_hair",
        "name (series)",
        "^_^",
        "wow!",
        "1girl",
        "16:9",
        "猫",
        "café",
        "it's",
        "Red Hat",
        "x.",
        "unbelievably",
    ]
)


@pytest.mark.parametrize("family", FAMILIES)
@given(
    pieces=st.lists(PIECES, min_size=1, max_size=12),
    limit=st.integers(1, 40),
    truncate=st.sampled_from(["whole_tags", "hard"]),
)
def test_ids_and_counts_are_those_of_the_whole_string(tokenizers, family, pieces, limit, truncate):
    model, t5, second = tokenizers[family]
    captions = caption_set([caption(*pieces)], tokenizer="t5", max_tokens=limit, truncate=truncate, shuffle_tags=True)
    (first_ids, second_ids), (draw,) = tokenize(model, captions, captions.once())[0][0], captions.preview()
    assert first_ids[first_ids >= 0].tolist() == t5(draw.caption).input_ids
    assert (
        second_ids[second_ids >= 0].tolist()
        == second(draw.caption, add_special_tokens=False).input_ids[: 75 if family == "flux" else None]
    )
    assert draw.tokens == len(t5(draw.caption).input_ids) - 1 <= limit
    if draw.dropped and truncate == "whole_tags" and not draw.shortened:
        assert len(t5(f"{draw.caption}, {draw.dropped[0]}").input_ids) - 1 > limit


def test_the_caption_commands_take_the_models_tokenizer_and_limit(tagloom, tmp_path, folders, models):
    (tmp_path / "a.png").touch()
    (tmp_path / "a.txt").write_text(", ".join(["cat"] * 400))
    counts = [
        tagloom("captions", tmp_path, "--json", "--model", m).records[0]["tokens"]
        for m in (folders["flux"], models["sd15"])
    ]
    assert counts == [511, 297]  # four chunks, less the commas at their three breaks
    assert (
        tagloom("captions", tmp_path, "--json", "--model", folders["flux"], "--max_tokens", 100).records[0]["tokens"]
        == 99
    )
    assert "reads t5 tokens" in tagloom("exposure", tmp_path, "--model", folders["flux"], "--tokenizer", "clip").err


@pytest.mark.parametrize(
    ("schedule", "settings", "shift"), [(1.0, {}, 1), (None, {}, math.exp(1.15)), (1.0, {"timestep_shift": 2.5}, 2.5)]
)
@pytest.mark.parametrize("sampling", ["sigmoid", "uniform"])
def test_the_flow_objective(schedule, settings, shift, sampling):
    config, levels = {"prediction_type": "flow", "training_shift": schedule}, [0.01, 0.3, 0.5, 0.99]
    latents, noise = torch.randn(2, 4, 1, 128, 128)
    task = make_objective(config, TrainSettings(timestep_sampling=sampling, **settings), CPU).add_noise(
        latents, noise, torch.tensor(levels)
    )
    plain = np.array([1 / (1 + math.exp(-NormalDist().inv_cdf(u))) if sampling == "sigmoid" else u for u in levels])
    assert task.time.tolist() == pytest.approx(shift / (shift + 1 / plain - 1), rel=1e-4)
    time = task.time.view(-1, 1, 1, 1)
    torch.testing.assert_close((task.noisy, task.target), ((1 - time) * latents + time * noise, noise - latents))


@pytest.mark.parametrize("family", FAMILIES)
def test_separate_files_are_the_same_model_as_the_folder(tmp_path, data, folders, family):
    files = separate_files(family, folders[family], tmp_path)
    variants = [{"model": folders[family]}, files]
    if family == "flux":
        prefixes = (
            "model.diffusion_model.",
            "vae.",
            "text_encoders.t5xxl.transformer.",
            "text_encoders.clip_l.transformer.",
        )
        save_file(
            {p + k: t for p, path in zip(prefixes, files.values(), strict=True) for k, t in load_file(path).items()},
            tmp_path / "all.safetensors",
        )
        variants.append({"model": tmp_path / "all.safetensors"})
    results = []
    for variant in variants:
        trainer, (batch, *_) = ready(make_job(data, **variant | SMALL))
        denoiser = {name: tensor.bfloat16() for name, tensor in trainer.predictor.model.denoiser.state_dict().items()}
        results.append((denoiser, batch.latents, trainer.predictor.encode(batch.tokens)))
    for denoiser, latents, text in results[1:]:
        assert same_tensors(denoiser, results[0][0])
        assert latents.equal(results[0][1])
        torch.testing.assert_close(text, results[0][2], atol=0.05 * (family == "anima") + 1e-5, rtol=0)
    for change, words in (
        ({"vae_file": None}, "Set vae_file"),
        ({"text_encoder_file": files["vae_file"]}, "not this model's"),
        ({"conv_rank": 2}, "conv_rank does not apply"),
    ):
        with pytest.raises(TagloomError, match=words):
            make_job(data, **files | change)


@pytest.mark.parametrize(("family", "billions"), [("flux", 11.9), pytest.param("anima", 1.96, marks=NEEDS_ANIMA)])
def test_real_size_names_and_shapes_convert_back(tmp_path, family, billions):
    from diffusers.loaders import single_file_utils as convert

    model, stored = original_shapes(family, configs := blank_configs(family, tiny=False))
    assert round(sum(weight.numel() for weight in model.denoiser.parameters()) / 1e9, 2) == billions
    found = family_of(model.checkpoint).describe_file(
        tmp_path, {key: list(tensor.shape) for key, tensor in stored.items()}, {}
    )
    assert found.configs == {part: configs[part] for part in model.exported}
    if family == "flux":
        converted, kind = (
            convert.convert_flux_transformer_checkpoint_to_diffusers(stored),
            diffusers.FluxTransformer2DModel,
        )
    else:
        own = {key: tensor for key, tensor in stored.items() if "llm_adapter" not in key}
        converted, kind = (
            convert.convert_cosmos_transformer_checkpoint_to_diffusers(own),
            diffusers.CosmosTransformer3DModel,
        )
    with torch.device("meta"):
        expected = kind.from_config(configs["transformer"]).state_dict()
    assert {name: t.shape for name, t in converted.items()} == {name: t.shape for name, t in expected.items()}
    assert len(model.lora_targets(False)) == {"flux": 19 * 12 + 38 * 5, "anima": 28 * 10}[family]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"mode": "full"}, {"base_8bit": True}], ids=str)
def test_a_run_learns_resumes_exactly_and_shuffles_anew(tmp_path, data, folders, family, options):
    options = (
        options
        | SMALL
        | {
            "steps": 8,
            "batch_size": 4,
            "warmup_steps": 0,
            "validation_images": 1,
            "shuffle_tags": True,
            "log_captions": True,
        }
    )
    whole = train_here(make_run(tmp_path / "a", data, folders[family], **options))
    broken = train_here(train_here(make_run(tmp_path / "b", data, folders[family], **options), stop_after=3))
    assert same_tensors(load_file(whole.result), load_file(broken.result))
    assert Account.read(whole).progress.validation[8] < Account.read(whole).progress.validation[0]
    assert len({json.loads(line)["caption"] for line in whole.caption_log.open()}) > 20
    if "mode" in options:
        assert find_checkpoint(str(whole.result)).family == family
    else:
        started, (batch, *_) = ready(make_job(data, folders[family], initial_lora=whole.result, **options))
        trained = load(whole.job(), whole.latest_state(), SimpleNamespace(count=print, note=print))[0]
        assert loss_of(started, batch) == pytest.approx(loss_of(trained, batch), rel=1e-4)


def test_eight_bit_layers_are_close_and_keep_no_wide_weight():
    torch.manual_seed(0)
    wide, kept = torch.nn.Linear(256, 128), []
    narrow = QuantisedLinear.of(EIGHT_BIT, wide.weight.data, wide.bias)
    narrow.bias, results = wide.bias, []
    for layer in (wide, narrow):
        x = torch.randn(4, 256, generator=torch.manual_seed(1)).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.numel() * t.element_size()) or t, lambda t: t
        ):
            kept.clear()
            output = layer(x)
        results.append(torch.cat([output, *torch.autograd.grad(output.sin().sum(), x)], 1))
    assert (results[0] - results[1]).norm() < 0.01 * results[0].norm()
    assert max(kept) == 256 * 128


@pytest.mark.skipif(HAS_ANIMA, reason="needs an older diffusers")
def test_an_old_diffusers_is_told_what_to_do(tagloom, tmp_path):
    assert "TAGLOOM_PYTHON" in tagloom("demo", "--family", "anima", "--out", tmp_path).err


def test_qwens_tokenizer_is_the_published_one():
    """The digest and the ids are those of Qwen's own vocab.json, read by transformers."""
    entries = json.dumps(sorted(qwen_vocabulary()[0].items()))
    assert hashlib.sha256(entries.encode()).hexdigest()[:16] == "e686c7d8a73c9d1d"
    tags = [16, 28552, 11, 1293, 1523, 1310, 11, 569, 18622, 320, 3528, 701, 220, 16, 11, 17, 15, 15, 7354]
    assert qwen_tokenizer().encode("1girl, long_hair, @artist (style), 1,200 steps").ids == tags
    assert qwen_tokenizer().encode("猫が座っている, café ^_^").ids == [
        100472,
        28195,
        99579,
        124777,
        11,
        51950,
        6306,
        67280,
    ]

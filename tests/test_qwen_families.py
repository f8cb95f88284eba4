"""Z-Image, FLUX.2 Klein and Krea 2, against diffusers' networks and converters and transformers' encoders."""

import json
import math
import shutil
from dataclasses import replace
from unittest.mock import Mock

import diffusers
import pytest
import torch
import transformers
from flow_files import kohya_lora, separate_files
from hypothesis import given
from hypothesis import strategies as st
from kit import (
    blank_configs,
    caption,
    caption_set,
    gap,
    loaded,
    loss_of,
    make_job,
    make_run,
    original_shapes,
    ready,
    same_tensors,
    shake,
    stepping,
    train_here,
    write,
    write_blank_model,
)
from safetensors.torch import load_file, save_file
from test_flow import PIECES

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.model_files.finder import find_checkpoint
from tagloom.engine.model_files.matching import with_matching_parts
from tagloom.engine.runs.account import Account
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.data.batches import tokenize
from tagloom.engine.training.objectives import make_objective
from tagloom.engine.training.starting import load
from tagloom.engine.training.tuning.graphs import pass_shapes

pytestmark = pytest.mark.skipif(not hasattr(diffusers, "Krea2Transformer2DModel"), reason="needs a newer diffusers")
NAMES = ["z_image", "flux2", "krea2"]
EACH = pytest.mark.parametrize("family", NAMES)
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
SPECIAL = {"<|im_start|>": 151644, "<|im_end|>": 151645, "<think>": 151667, "</think>": 151668}
PROMPTS = ["a photo of a tram, 1girl, @artist (x), 猫 ^_^, " + "red hat, " * 8 + "fog", ""]
SMALL = {"resolution": 128}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen")
    for family in NAMES:
        write_blank_model(root / family, family, blank_configs(family, tiny=True))
        shake(root / family)
    return {family: root / family for family in NAMES}


@pytest.fixture(scope="module")
def tokenizer(folders):
    """With Qwen's special tokens at their published ids, and its template for one message."""
    found = transformers.Qwen2Tokenizer.from_pretrained(folders["krea2"] / "tokenizer")
    names = {number: token for token, number in SPECIAL.items()}
    found.add_tokens([names.get(number, f"<|unused {number}|>") for number in range(151644, 151669)], True)
    thinking = "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
    found.chat_template = (
        CHAT.format("{{ messages[0].content }}").replace("assistant\n", "assistant{{ '\\n' }}") + thinking
    )
    return found


def their_prediction(family, folder, tokenizer, noisy, time, lora):
    """By the pipelines' own functions."""
    network = getattr(diffusers, FAMILIES[family].transformer_class).from_pretrained(folder / "transformer")
    network.load_lora_adapter(load_file(lora))
    assert 2 * sum(hasattr(module, "lora_A") for module in network.modules()) == len(load_file(lora))
    kind = transformers.Qwen3VLModel if family == "krea2" else transformers.Qwen3Model
    encoder = kind.from_pretrained(folder / "text_encoder")
    if family == "z_image":
        text = diffusers.ZImagePipeline(None, None, encoder, tokenizer, network)._encode_prompt(list(PROMPTS), "cpu")
        return -torch.stack(network(list(noisy[:, :, None]), 1 - time, text).sample)[:, :, 0]
    if family == "flux2":
        pipeline = diffusers.Flux2KleinPipeline
        text = pipeline._get_qwen3_prompt_embeds(encoder, tokenizer, PROMPTS)
        patches = pipeline._patchify_latents(noisy)
        places = pipeline._prepare_latent_ids(patches), pipeline._prepare_text_ids(text)
        predicted = network(pipeline._pack_latents(patches), text, time, *places).sample
        return pipeline._unpatchify_latents(predicted.mT.reshape(patches.shape))
    pipeline = diffusers.Krea2Pipeline(None, None, encoder, tokenizer, network)
    text, mask = pipeline.get_text_hidden_states(PROMPTS, device="cpu")
    height, width = noisy.shape[2:]
    places = pipeline.prepare_position_ids(512, height // 2, width // 2, "cpu")
    predicted = network(pipeline._pack_latents(noisy, *noisy.shape), text, time, places, mask).sample
    return pipeline._unpack_latents(predicted, 8 * height, 8 * width)[:, :, 0]


@EACH
def test_diffusers_loads_our_lora_and_predicts_the_same_from_captions(tmp_path, data, folders, tokenizer, family):
    options = SMALL | {"alpha": 2, "learning_rate": 0.03, "warmup_steps": 0, "save_precision": "fp32"}
    run = train_here(make_run(tmp_path / "run", data, folders[family], **options))
    captions = caption_set([caption(prompt) for prompt in PROMPTS], tokenizer="qwen")
    time = torch.tensor([0.3, 0.9])
    predictions = []
    for state in (None, run.latest_state()):
        predictor = load(run.job(), state, Mock()).trainer.predictor
        noisy = torch.randn(2, predictor.model.latent_channels, 6, 10, generator=torch.manual_seed(0))
        with predictor.evaluating():
            text = predictor.encode(tokenize(predictor.model, captions, captions.once())[0])
            predictions.append(predictor.predict(noisy, time, text))
    with torch.no_grad():
        theirs = their_prediction(family, folders[family], tokenizer, noisy, time, run.result)
    assert gap(predictions[1], theirs) < 1e-4
    assert gap(predictions[0], theirs) > 1e-2


@pytest.mark.parametrize("family", ["z_image", "krea2"])
def test_masked_text_is_not_padded_to_512_tokens(tmp_path, folders, family):
    files = {}
    for number, tags in enumerate((1, 10, 11, 12, 13, 14, 20, 40, 200)):
        files |= {
            f"{number}.png": (128, 128),
            f"{number}.txt": ", ".join(f"tag {tag % 10}{chr(97 + tag // 10)}" for tag in range(tags)),
        }
    job = make_job(write(tmp_path, files), folders[family], steps=9, shuffle_tags=False, **SMALL)
    stepper, planned = stepping(job)
    predictor = stepper.trainer.predictor
    lengths = set()
    for batch in (step.batches[0] for step in planned):
        padded = replace(batch, text=predictor.encode(batch.tokens))
        length = batch.text["states"].shape[1]
        assert 0 <= length - padded.text["mask"].sum() < 64
        assert loss_of(stepper.trainer, batch) == pytest.approx(loss_of(stepper.trainer, padded), rel=1e-6)
        lengths.add(length)
    assert len(lengths) >= 3
    shapes = pass_shapes(job, predictor.model, batch, predictor.hardware.team, 0, 1)
    assert set(shapes) == {step.batches[0].shape for step in planned}


def test_kleins_latents_equal_diffusers_and_decode_back(folders):
    vae = diffusers.AutoencoderKLFlux2.from_pretrained(folders["flux2"] / "vae")
    pipeline = diffusers.Flux2KleinPipeline(None, vae, None, None, None)
    pixels = torch.rand(1, 3, 32, 48) * 2 - 1
    ours = loaded(folders["flux2"]).load_autoencoder(torch.device("cpu"))
    latents = ours.encode(pixels)[0]
    torch.testing.assert_close(pipeline._patchify_latents(latents), pipeline._encode_vae_image(pixels, None))
    assert gap(ours.decode(latents, 256), vae.decode(vae.encode(pixels).latent_dist.mean).sample) < 1e-4


@pytest.mark.parametrize("side", [64, 128, 192])
def test_samples_take_their_authors_shifts(folders, side):
    from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
    from diffusers.pipelines.krea2.pipeline_krea2 import calculate_shift

    patches = side * side // 4
    logarithms = [math.log(3), compute_empirical_mu(patches, 2), calculate_shift(patches, 256, 6400)]
    for family, logarithm in zip(NAMES, logarithms, strict=True):
        predict = Mock(return_value=0)
        objective = make_objective(loaded(folders[family]).schedule, TrainSettings(), None)
        list(objective.denoise(predict, torch.zeros(1, 1, side, side), 2))
        assert predict.call_args.args[1].item() == pytest.approx(1 / (1 + math.exp(-logarithm)))


@given(st.lists(PIECES, min_size=1, max_size=12), st.integers(3, 40), st.sampled_from(["whole_tags", "hard"]))
def test_counts_and_cuts_are_those_of_the_whole_string(tokenizer, pieces, limit, truncate):
    settings = {"tokenizer": "qwen", "max_tokens": limit, "truncate": truncate, "shuffle_tags": True}
    (draw,) = caption_set([caption(*pieces)], **settings).preview()
    assert draw.tokens == len(tokenizer(draw.caption).input_ids) <= limit
    if draw.dropped and truncate == "whole_tags" and not draw.shortened:
        assert len(tokenizer(f"{draw.caption}, {draw.dropped[0]}").input_ids) > limit


@pytest.mark.parametrize(
    ("family", "billions", "adapted"),
    [("z_image", 6.15, 30 * 7), ("flux2", 3.88, 5 * 12 + 20 * 2), ("krea2", 12.82, 28 * 8)],
)
def test_real_size_names_and_shapes_convert_back(tmp_path, family, billions, adapted):
    model, stored = original_shapes(family, configs := blank_configs(family, tiny=False))
    assert round(sum(weight.numel() for weight in stored.values()) / 1e9, 2) == billions
    assert len(model.lora_targets(False)) == adapted
    with torch.device("meta"):
        expected = getattr(diffusers, FAMILIES[family].transformer_class)(**configs["transformer"]).state_dict()
    for layout in (stored, expected):
        found = FAMILIES[family].describe_file(tmp_path, {key: list(t.shape) for key, t in layout.items()}, {})
        assert found.configs == {"transformer": configs["transformer"]}
    convert = getattr(diffusers.loaders.single_file_utils, f"convert_{family}_transformer_checkpoint_to_diffusers")
    assert {name: t.shape for name, t in convert(stored).items()} == {name: t.shape for name, t in expected.items()}


def test_an_anima_of_forty_blocks_is_read_whole(tmp_path):
    configs = blank_configs("anima", tiny=False)
    configs["transformer"]["num_layers"] = 40
    _, stored = original_shapes("anima", configs)
    shapes = {key: list(tensor.shape) for key, tensor in stored.items()} | {"net.pos_embedder.seq": [256]}
    assert round(sum(map(math.prod, shapes.values())) / 1e9, 1) == 2.9
    assert FAMILIES["anima"].describe_file(tmp_path, shapes, {}).configs["transformer"] == configs["transformer"]


@pytest.fixture(scope="module")
def files(folders, tmp_path_factory):
    return {family: separate_files(family, folders[family], tmp_path_factory.mktemp(family)) for family in NAMES}


@EACH
def test_separate_files_in_bf16_and_fp8_are_the_folders_model(tmp_path, data, folders, files, family):
    own = files[family]
    narrow = {}
    for key, tensor in load_file(own["model"]).items():
        narrow[key] = tensor
        if tensor.dim() == 2 and key.endswith(".weight"):
            scale = tensor.abs().max().float() / 448
            narrow[key] = (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            narrow[f"{key}_scale"] = scale
    save_file(narrow, tmp_path / "fp8.safetensors")
    results = []
    for variant in ({"model": folders[family]}, own, own | {"model": tmp_path / "fp8.safetensors"}):
        trainer, (batch, *_) = ready(make_job(data, **variant | SMALL))
        predictor = trainer.predictor
        with predictor.evaluating():
            results.append(predictor.predict(batch.latents, torch.tensor([0.5]), predictor.encode(batch.tokens)))
    assert gap(results[1], results[0]) < 0.02
    assert 0 < gap(results[2], results[1]) < 0.15


@EACH
def test_another_trainers_lora_is_taken_on(tmp_path, data, files, family):
    lora, merged = kohya_lora(files[family]["model"])
    save_file(lora, tmp_path / "lora.safetensors")
    save_file(merged, tmp_path / "merged.safetensors")
    started, (batch, *_) = ready(make_job(data, initial_lora=tmp_path / "lora.safetensors", **files[family] | SMALL))
    plain, _ = ready(make_job(data, **files[family] | SMALL | {"model": tmp_path / "merged.safetensors"}))
    assert loss_of(started, batch) == pytest.approx(loss_of(plain, batch), rel=1e-4)


@pytest.mark.slow
@EACH
@pytest.mark.parametrize("options", [{"mode": "full"}, {"mode": "lokr", "base_8bit": True}], ids=str)
def test_a_run_learns_resumes_exactly_draws_and_shuffles_anew(tmp_path, data, folders, family, options):
    options = options | SMALL | {"steps": 6, "batch_size": 3, "warmup_steps": 0, "validation_images": 1}
    options |= {"shuffle_tags": True, "log_captions": True, "samples": True, "sample_steps": 1}
    whole = train_here(make_run(tmp_path / "a", data, folders[family], **options))
    broken = train_here(train_here(make_run(tmp_path / "b", data, folders[family], **options), stop_after=3))
    assert same_tensors(load_file(whole.result), load_file(broken.result))
    account = Account.read(whole)
    assert account.progress.validation[6] < account.progress.validation[0]
    assert list(account.samples()) == [0, 6]
    assert len({json.loads(line)["caption"] for line in whole.caption_log.open()}) > 12
    if options["mode"] == "full":
        assert find_checkpoint(str(whole.result)).family == family


@pytest.mark.parametrize(
    ("family", "distilled", "base", "remedy"),
    [
        ("z_image", "z_image_turbo_bf16", "z_image_de_turbo_v1", "Tongyi-MAI/Z-Image"),
        ("flux2", "flux-2-klein-4b", "flux-2-klein-base-4b", "FLUX.2-klein-base-4B"),
        ("krea2", "krea2_turbo_fp8_scaled", "krea2_raw_bf16", "Krea-2-Raw"),
    ],
)
def test_a_distilled_model_is_refused_with_its_base(tmp_path, data, folders, files, family, distilled, base, remedy):
    def named(name):
        return files[family] | {"model": shutil.copy(files[family]["model"], tmp_path / f"{name}.safetensors")}

    assert make_job(data, **named(base)).checkpoint.family == family
    marked = shutil.copytree(folders[family], tmp_path / "marked")
    (marked / "model_index.json").write_text('{"is_distilled": true}')
    for variant in (named(distilled), {"model": marked}):
        with pytest.raises(TagloomError, match=f"is distilled.*{remedy}"):
            make_job(data, **variant)


def test_each_model_finds_its_own_parts_among_a_hosts_files(tmp_path, data, files):
    names = {
        ("z_image", "text_encoder_file"): "qwen_3_4b",
        ("flux2", "text_encoder_file"): "qwen_3_4b_abliterated",
        ("krea2", "text_encoder_file"): "qwen3vl_4b",
        ("z_image", "vae_file"): "ae",
        ("flux2", "vae_file"): "flux2-vae",
        ("krea2", "vae_file"): "qwen_image_vae",
    }
    listed = [str(shutil.copy(files[f][part], tmp_path / f"{name}.safetensors")) for (f, part), name in names.items()]
    (tmp_path / "a.safetensors").write_text("broken")
    listed.append(str(tmp_path / "a.safetensors"))
    for family in NAMES:
        found = with_matching_parts(TrainSettings(model=files[family]["model"]), listed)
        encoder = names["krea2" if family == "krea2" else "z_image", "text_encoder_file"]
        assert found.text_encoder_file == str(tmp_path / f"{encoder}.safetensors")
        assert found.vae_file == str(tmp_path / f"{names[family, 'vae_file']}.safetensors")
    other = (tmp_path / "ae.safetensors").rename(tmp_path / "sd3_vae.safetensors")  # of the same shapes
    with pytest.raises(TagloomError, match=r"needs the FLUX.1 VAE.*If sd3_vae.safetensors is that"):
        with_matching_parts(TrainSettings(model=files["z_image"]["model"]), [*listed, str(other)])
    with pytest.raises(TagloomError, match="not this model's Qwen3-VL"):
        make_job(data, **files["krea2"] | {"text_encoder_file": listed[0]})

"""Finding a model's parts among look-alikes. The files have real networks' headers, and a hole for their weights."""

import json
import os
from functools import cache

import diffusers
import pytest
import torch
import transformers
from kit import blank_configs, original_shapes

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.model_files.matching import with_matching_parts
from tagloom.engine.settings import TrainSettings

pytestmark = [
    pytest.mark.skipif(not hasattr(diffusers, "Krea2Transformer2DModel"), reason="needs a newer diffusers"),
    pytest.mark.skipif(os.name == "nt", reason="there the holes would fill the disk"),
]


def shapes_of(build, prefix=""):
    with torch.device("meta"):
        return {prefix + key: list(tensor.shape) for key, tensor in build().state_dict().items()}


def qwen(width, inner, layers, heads, vocabulary=151936, key_heads=8, head=128):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head}
    return shapes_of(lambda: transformers.Qwen3Model(transformers.Qwen3Config(**sizes)), "model.")


def qwen_06b(**changes):
    return qwen(**{"width": 1024, "inner": 3072, "layers": 28, "heads": 16} | changes)


def qwen_4b(**changes):
    return qwen(**{"width": 2560, "inner": 9728, "layers": 36, "heads": 32} | changes)


def qwen_vl(**changes):
    return qwen_4b(**changes) | {"model.visual.pos_embed.weight": [2304, 1024]}


def t5(**changes):
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
    return shapes_of(lambda: transformers.T5EncoderModel(transformers.T5Config(**sizes | changes)))


def clip(**changes):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    return shapes_of(lambda: transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes | changes)))


def vae(kind="AutoencoderKL", **changes):
    sizes = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
    sizes |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return shapes_of(lambda: getattr(diffusers, kind)(**sizes | changes))


def flux_vae(**changes):
    return vae(**{"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False} | changes)


def flux2_vae(**changes):
    return vae("AutoencoderKLFlux2", **changes)


def wan_vae(width=96, latents=16, inputs=3, outputs=3):
    """Its ends alone, under the original names."""
    return {
        "encoder.conv1.weight": [width, inputs, 3, 3, 3],
        "decoder.conv1.weight": [4 * width, latents, 3, 3, 3],
        "decoder.middle.0.residual.0.gamma": [4 * width, 1, 1, 1],
        "decoder.head.2.weight": [outputs, width, 3, 3, 3],
    }


def without(shapes, piece):
    return {key: shape for key, shape in shapes.items() if piece not in key}


def write_header(path, shapes, packed=""):
    header = {}
    end = 0
    for key, shape in shapes.items():
        dtype, item_bytes = ("U8", 1) if packed and packed in key else ("BF16", 2)
        start = end
        end += item_bytes * torch.Size(shape).numel()
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return str(path)


@cache
def model_shapes(family, **changes):
    configs = blank_configs(family, tiny=False)
    configs["transformer"] |= changes
    return {key: list(tensor.shape) for key, tensor in original_shapes(family, configs)[1].items()}


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    parts = {
        "qwen_3_06b_base": qwen_06b(),
        "qwen_3_4b_bf16": qwen_4b(),
        "qwen_3_8b_bf16": qwen(4096, 12288, 36, 32),
        "qwen3vl_4b_bf16": qwen_vl(),
        "t5xxl_fp16": t5(),
        "clip_l_fp16": clip(),
        "flux1_ae_bf16": flux_vae(),
        "flux2_vae_bf16": flux2_vae(),
        "qwen_image_vae": wan_vae(),
    }
    return {name: write_header(folder / f"{name}.safetensors", shapes) for name, shapes in parts.items()}


@pytest.fixture
def model(tmp_path):
    def write(family, **changes):
        return TrainSettings(model=write_header(tmp_path / "base.safetensors", model_shapes(family, **changes)))

    return write


TEXT = "text_encoder_file"
# Each has a shorter name than the right file, which would put it first.
LOOK_ALIKES = [
    ("anima", TEXT, "qwen_3_06b_base", "qwen_0.6b_ace", lambda: qwen_06b(vocabulary=151669), "151,669 tokens"),
    ("anima", TEXT, "qwen_3_06b_base", "qwen", lambda: qwen_06b(layers=27), "27 layers, not 28"),
    ("anima", TEXT, "qwen_3_06b_base", "qwen", lambda: without(qwen_06b(), "model.norm."), "lacks norm.weight"),
    ("z_image", TEXT, "qwen_3_4b_bf16", "qwen_4b_ace15", lambda: qwen_4b(vocabulary=217204), "217,204 tokens"),
    ("z_image", TEXT, "qwen_3_4b_bf16", "qwen", lambda: without(qwen_4b(), "34.self_attn.v"), "34 layers, not 36"),
    ("z_image", TEXT, "qwen_3_4b_bf16", "qwen", lambda: qwen_4b(layers=40), "40 layers, not 36"),
    ("z_image", TEXT, "qwen_3_4b_bf16", "qwen", lambda: qwen_4b(inner=10240), "10,240 feed-forward"),
    ("flux2", TEXT, "qwen_3_4b_bf16", "qwen_4b_ace15", lambda: qwen_4b(vocabulary=217204), "217,204 tokens"),
    ("flux2", TEXT, "qwen_3_4b_bf16", "qwen", lambda: qwen_4b(heads=16), "16 attention heads"),
    ("flux2", TEXT, "qwen_3_4b_bf16", "qwen", lambda: qwen_4b(key_heads=4), "4 heads for keys"),
    ("krea2", TEXT, "qwen3vl_4b_bf16", "qwen", lambda: qwen_vl(head=256), "256 channels in a head"),
    ("flux", TEXT, "t5xxl_fp16", "t5_umt5", lambda: t5(vocab_size=256384), "256,384 tokens"),
    ("flux", TEXT, "t5xxl_fp16", "t5", lambda: t5(num_layers=12), "12 layers, not 24"),
    ("flux", TEXT, "t5xxl_fp16", "t5", lambda: t5(num_heads=32), "32 attention heads"),
    ("flux", "clip_file", "clip_l_fp16", "longclip_l", lambda: clip(max_position_embeddings=248), "248 places"),
    ("flux", "clip_file", "clip_l_fp16", "clip_l", lambda: clip(num_hidden_layers=11), "11 layers, not 12"),
    ("flux", "clip_file", "clip_l_fp16", "clip_l", lambda: clip(vocab_size=49409), "49,409 tokens"),
    ("flux", "vae_file", "flux1_ae_bf16", "ae", lambda: flux_vae(use_quant_conv=True), "1 layers that mix"),
    ("flux", "vae_file", "flux1_ae_bf16", "ae", lambda: flux_vae(layers_per_block=3), "3 blocks in a level"),
    ("z_image", "vae_file", "flux1_ae_bf16", "ae", lambda: flux_vae(block_out_channels=[128] * 4), "at level 2"),
    ("z_image", "vae_file", "flux1_ae_bf16", "ae", lambda: flux_vae(out_channels=4), "4 output channels"),
    ("flux2", "vae_file", "flux2_vae_bf16", "vae", lambda: flux2_vae(in_channels=4), "4 input channels"),
    ("anima", "vae_file", "qwen_image_vae", "qwenimage", lambda: wan_vae(inputs=4, outputs=4), "4 input channels"),
    ("anima", "vae_file", "qwen_image_vae", "qwenimage", lambda: wan_vae(outputs=12), "12 output channels"),
    ("krea2", "vae_file", "qwen_image_vae", "qwenimage", lambda: wan_vae(160, 48, 12, 12), "48 latent channels"),
]


@pytest.mark.parametrize(("family", "setting", "wanted", "name", "shapes", "reason"), LOOK_ALIKES)
def test_a_look_alike_is_passed_over_and_named(tmp_path, right, model, family, setting, wanted, name, shapes, reason):
    files = [*right.values(), write_header(tmp_path / f"{name}.safetensors", shapes())]
    assert getattr(with_matching_parts(model(family), files), setting) == right[wanted]
    told = []
    with_matching_parts(model(family), files, told.append)
    (note,) = told
    assert note.startswith(f"Passed over {name}.safetensors: ")
    assert reason in note
    files.remove(right[wanted])
    with pytest.raises(TagloomError, match=f"none was found.*Passed over {name}.safetensors: .*{reason}"):
        with_matching_parts(model(family), files)


def test_the_larger_klein_takes_the_larger_encoder_and_a_smaller_decoder(tmp_path, right, model):
    small = write_header(tmp_path / "small.safetensors", flux2_vae(decoder_block_out_channels=[96, 192, 384, 384]))
    found = with_matching_parts(model("flux2", joint_attention_dim=12288), [*right.values(), small])
    assert (found.text_encoder_file, found.vae_file) == (right["qwen_3_8b_bf16"], small)


@pytest.mark.parametrize("family", ["z_image", "flux2", "krea2"])
def test_an_encoder_may_end_where_the_model_stops_reading(tmp_path, right, model, family):
    last = max(FAMILIES[family].model_class().reading.layers)
    shapes = qwen_vl if family == "krea2" else qwen_4b
    too_short = write_header(tmp_path / "qwen.safetensors", shapes(layers=last - 1))
    enough = write_header(tmp_path / "qwen3.safetensors", shapes(layers=last))
    assert with_matching_parts(model(family), [*right.values(), too_short, enough]).text_encoder_file == enough


def test_files_that_fit_and_are_not_taken_are_named(tmp_path, right, model):
    others = [
        write_header(tmp_path / "qwen_3_4b_abliterated.safetensors", qwen_4b()),
        write_header(tmp_path / "qwen_fp4.safetensors", qwen_4b(), packed="mlp"),
        write_header(tmp_path / "sd3_vae.safetensors", flux_vae()),
    ]
    told = []
    with_matching_parts(model("z_image"), [*right.values(), *others], told.append)
    packed, longer, unusual = told
    assert "qwen_fp4.safetensors: quantised to" in packed
    assert "qwen_3_4b_abliterated.safetensors: it fits too, but qwen_3_4b_bf16.safetensors comes first" in longer
    assert "sd3_vae.safetensors: it fits, but is not named like the FLUX.1 VAE" in unusual


def test_where_none_is_found_the_files_with_its_name_are_explained(tmp_path, right, model):
    packed = write_header(tmp_path / "qwen_fp4.safetensors", qwen_4b(), packed="mlp")
    os.truncate(cut := write_header(tmp_path / "qwen_3_4b.safetensors", qwen_4b()), 10**6)
    with pytest.raises(TagloomError) as raised:
        with_matching_parts(model("z_image"), [packed, cut, right["qwen_3_8b_bf16"], right["t5xxl_fp16"]])
    assert "qwen_fp4.safetensors: quantised to" in str(raised.value)
    assert "qwen_3_4b.safetensors: cut short" in str(raised.value)
    assert "4,096 channels and not 2,560" in str(raised.value)
    assert "t5xxl" not in str(raised.value)

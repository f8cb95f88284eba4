import copy

import pytest
import torch
from kit import make_job, make_run, train_here
from peft import LoraConfig, inject_adapter_in_model
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from tagloom.engine.demo import FAMILIES
from tagloom.engine.models.family import open_model
from tagloom.engine.training.lora import attach_lora


def twins(network, paths, rank, alpha):
    """Our layers on `network` and peft's on a copy, with the same non-zero factors."""
    theirs = inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=paths), copy.deepcopy(network))
    pairs = []
    for path, ours in attach_lora({path: (network, path) for path in paths}, rank, alpha, seed=0).items():
        layer = theirs.get_submodule(path)
        nn.init.normal_(ours.up, std=0.1)
        for mine, other in ((ours.down, layer.lora_A["default"].weight), (ours.up, layer.lora_B["default"].weight)):
            other.data.copy_(mine)
            pairs.append((mine, other))
    return theirs, pairs


@pytest.mark.parametrize(("rank", "alpha"), [(4, 4), (8, 1), (1, 3)])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(24, 40), (2, 7, 24)),
        (lambda: nn.Linear(24, 40, bias=False), (5, 24)),
        (lambda: nn.Conv2d(12, 20, 1), (2, 12, 6, 5)),
        (lambda: nn.Conv2d(12, 20, 3, stride=2, padding=1), (2, 12, 6, 5)),
    ],
)
def test_outputs_and_gradients_equal_pefts(layer, shape, rank, alpha):
    torch.manual_seed(0)
    ours = nn.ModuleDict({"layer": layer()}).requires_grad_(False)
    theirs, pairs = twins(ours, ["layer"], rank, alpha)
    x = torch.randn(shape, requires_grad=True)
    results = []
    for side, network in enumerate((ours, theirs)):
        output = network["layer"](x)
        results.append([output, *torch.autograd.grad(output.sin().sum(), [x, *(pair[side] for pair in pairs)])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_unet_equals_pefts(data, models, family):
    torch.manual_seed(0)
    job = make_job(data, models[family])
    model = open_model(job.checkpoint, job.settings)
    model.load(torch.device("cpu"), torch.float32, torch.float32)
    ours = model.denoiser
    theirs, pairs = twins(ours, [path for _, path in model.lora_targets(text=False).values()], 4, 2)
    inputs = (
        torch.randn(2, 4, 8, 8),
        torch.tensor([10, 900]),
        model.encode_text(torch.randint(999, (2, 1, 75))),
        torch.ones(2, 6),
    )
    results = []
    for side, model.denoiser in enumerate((ours, theirs)):
        output = model.predict(*inputs)
        results.append([output, *torch.autograd.grad(output.square().mean(), [pair[side] for pair in pairs])])
    assert all(gradient.any() for gradient in results[0])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("family", "version", "names"),
    [
        (
            "sd15",
            "sd_v1",
            ["lora_unet_down_blocks_0_attentions_0_proj_in", "lora_te_text_model_encoder_layers_0_mlp_fc1"],
        ),
        ("sd2", "sd_v2_v", ["lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_out_0"]),
        (
            "sdxl",
            "sdxl_base_v1-0",
            [
                "lora_unet_input_blocks_3_1_transformer_blocks_1_ff_net_2",
                "lora_te2_text_model_encoder_layers_2_self_attn_q_proj",
            ],
        ),
    ],
)
def test_the_file_is_in_kohyas_format(tmp_path, data, models, family, version, names):
    run = train_here(make_run(tmp_path / "run", data, models[family], alpha=2, train_text_encoder=True))
    tensors = load_file(run.result)
    for name in names:
        assert tensors[f"{name}.alpha"] == 2
        assert tensors[f"{name}.lora_down.weight"].shape[0] == tensors[f"{name}.lora_up.weight"].shape[1] == 4
    assert all(tensor.any() for tensor in tensors.values())  # every layer that is written has learnt
    with safe_open(str(run.result), "pt") as file:
        metadata = file.metadata()
    expected = {"ss_base_model_version": version, "ss_network_dim": "4", "ss_network_alpha": "2.0", "ss_steps": "3"}
    assert metadata.items() >= expected.items()
    assert str(tmp_path.parent.name) not in str(metadata)

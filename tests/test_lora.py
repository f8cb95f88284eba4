import copy

import pytest
import torch
from kit import LAYERS, SD_FAMILIES, adapter_on, loaded, loss_of, make_job, make_run, ready, train_here
from peft import LoraConfig, inject_adapter_in_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call

from tagloom.engine.errors import TagloomError
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.adapters.lora import Lora


def twin(network, paths, ours, rank, alpha):
    """peft's layers on `network`, given the same non-zero factors as ours. `paths` are by our names."""
    theirs = inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(paths.values())), network)
    pairs = []
    for name, path in paths.items():
        layer, down, up = (
            theirs.get_submodule(path),
            *(ours.parameters[f"{name}.lora_{s}.weight"] for s in ("down", "up")),
        )
        nn.init.normal_(up, std=0.1)
        for mine, other in ((down, layer.lora_A["default"].weight), (up, layer.lora_B["default"].weight)):
            other.data.copy_(mine)
            pairs.append((mine, other))
    return theirs, pairs


@pytest.mark.parametrize(("rank", "alpha"), [(4, 4), (8, 1), (1, 3)])
@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_outputs_and_gradients_equal_pefts(layer, shape, rank, alpha):
    torch.manual_seed(0)
    plain = copy.deepcopy(ours := nn.ModuleDict({"layer": layer()}).requires_grad_(False))
    network = adapter_on(ours, rank=rank, alpha=alpha, conv_rank=rank)
    theirs, pairs = twin(plain, {"name": "layer"}, network, rank, alpha)
    values, results = torch.randn(shape), []
    for side, layers in enumerate((ours, theirs)):
        with network.bound():
            (output := layers["layer"](x := values.clone().requires_grad_())).sin().sum().backward()
        results.append([output, x.grad, *(pair[side].grad for pair in pairs)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("convolutions", [False, True])
@pytest.mark.parametrize("family", SD_FAMILIES)
def test_a_whole_unet_with_fused_projections_equals_pefts(models, family, convolutions):
    torch.manual_seed(0)
    ours, theirs = loaded(models[family]), loaded(models[family])
    network = Lora(ours, TrainSettings(rank=4, alpha=2, conv_rank=4 if convolutions else 0), seed=0)
    paths = {name: path for name, (_, path) in theirs.lora_targets(False, convolutions).items()}
    assert paths.keys() == {name for names in network.layers.values() for name in names}
    assert len(network.layers) < len(paths)
    _, pairs = twin(theirs.denoiser, paths, network, 4, 2)
    text = ours.encode_text(torch.randint(999, (2, 1, 75)))
    inputs, results = (torch.randn(2, 4, 8, 8), torch.tensor([10, 900]), text | {"geometry": torch.ones(2, 6)}), []
    for side, model in enumerate((ours, theirs)):
        with network.bound():
            (output := model.predict(*inputs)).square().mean().backward()
        results.append([output, *(pair[side].grad for pair in pairs)])
    assert all(gradient.any() for gradient in results[0])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_dora_equals_the_papers_formula(layer, shape):
    torch.manual_seed(0)
    ours = nn.ModuleDict({"layer": (base := layer())}).requires_grad_(False)
    network = adapter_on(ours, rank=4, alpha=2, conv_rank=4, dora=True)
    x = torch.randn(shape)
    with network.bound():
        torch.testing.assert_close(ours["layer"](x), base(x))
    network.flat.data += 0.1 * torch.randn_like(network.flat)
    with network.bound():
        (output := ours["layer"](x)).sin().sum().backward()
    down, up, magnitude = (weight.detach().clone().requires_grad_() for weight in network.parameters.values())
    direction = base.weight + 0.5 * torch.einsum("or,ri...->oi...", up.flatten(1), down)
    lengths = direction.transpose(0, 1).flatten(1).norm(dim=1).detach().view(magnitude.shape)
    (expected := functional_call(base, {"weight": magnitude * direction / lengths}, x)).sin().sum().backward()
    torch.testing.assert_close(
        [output, *(weight.grad for weight in network.parameters.values())],
        [expected, down.grad, up.grad, magnitude.grad],
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", [{}, {"conv_rank": 2, "train_text_encoder": True}, {"dora": True}])
@pytest.mark.parametrize("shape", [{"rank": None}, {"rank": 6, "alpha": 1}])
def test_a_run_can_start_from_a_lora_of_another_rank_and_alpha(tmp_path, data, models, kind, shape):
    first = train_here(make_run(tmp_path / "a", data, models["sd15"], alpha=2, learning_rate=0.03, **kind))
    trained, (batch, *_) = ready(first.job())
    before = loss_of(trained, batch)
    for name, weight in load_file(first.latest_state().folder / "weights.safetensors").items():
        trained.adapter.parameters[name].data.copy_(weight)
    started, _ = ready(make_job(data, models["sd15"], initial_lora=first.result, **shape))
    assert abs(loss_of(started, batch) - loss_of(trained, batch)) < 0.01 * abs(before - loss_of(trained, batch))


def test_a_lora_that_does_not_fit_is_refused(tmp_path, data, models):
    lora = train_here(make_run(tmp_path / "a", data, models["sdxl"], steps=1)).result
    with pytest.raises(TagloomError, match="its rank is 4"):
        make_job(data, models["sdxl"], initial_lora=lora, rank=2)
    with pytest.raises(TagloomError, match=r"a\.safetensors: its layer .* does not fit"):
        ready(make_job(data, models["sd15"], initial_lora=lora))
    save_file({"lora_unet_x.hada_w1_a": torch.ones(1)}, tmp_path / "loha.safetensors")
    with pytest.raises(TagloomError, match="not a kind of LoRA"):
        make_job(data, models["sd15"], initial_lora=tmp_path / "loha.safetensors")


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

"""LoKr and LoHa against LyCORIS, and what all adapters share against formulas."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import LAYERS, adapter_on, make_job, make_run, ready, ready_to_step, train_here
from safetensors.torch import load_file
from torch import nn

from tagloom.engine.errors import TagloomError
from tagloom.engine.training.adapters.dropout import kept
from tagloom.engine.weights.lora_file import factorise

if torch.__version__ < "2.4":
    pytest.skip("LyCORIS needs a newer torch", allow_module_level=True)

from lycoris.functional.general import factorization
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule

KINDS = [
    (LokrModule, {"mode": "lokr", "rank": 2}, {}),
    (LokrModule, {"mode": "lokr", "rank": 2, "lokr_factor": 2}, {"factor": 2}),
    (LokrModule, {"mode": "lokr", "rank": 1, "lokr_decompose_both": True}, {"decompose_both": True}),
    (LokrModule, {"mode": "lokr", "rank": 2, "lokr_full_matrix": True}, {"full_matrix": True}),
    (LokrModule, {"mode": "lokr", "rank": 100_000, "lokr_factor": 6}, {"factor": 6}),
    (LohaModule, {"mode": "loha", "rank": 3}, {}),
    (LoConModule, {"mode": "lora", "rank": 3}, {}),
]


def twins(layer, kind, settings, arguments):
    """Ours and LyCORIS's on the same layer, with the same random factors."""
    torch.manual_seed(0)
    plain = copy.deepcopy(ours := nn.ModuleDict({"layer": layer()}).requires_grad_(False))
    is_wide = plain["layer"].weight.shape[2:] == (3, 3)
    network = adapter_on(ours, alpha=1.5, conv_rank=settings["rank"], conv_alpha=0.7, **settings)
    theirs = kind("name", plain["layer"], 1, settings["rank"], 0.7 if is_wide else 1.5, **arguments)
    theirs.apply_to()
    others = dict(theirs.named_parameters())
    assert {f"name.{key}": weight.shape for key, weight in others.items()} == {
        key: weight.shape for key, weight in network.parameters.items()
    }
    pairs = [(network.parameters[f"name.{key}"], weight) for key, weight in others.items()]
    for mine, other in pairs:
        assert bool(mine.any()) == bool(other.any())  # the same factor starts at zero
        other.data.copy_(mine.data.normal_(0, 0.3))
    return network, (ours["layer"], plain["layer"]), theirs, pairs


@pytest.mark.parametrize(("kind", "settings", "arguments"), KINDS, ids=str)
@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_outputs_and_gradients_equal_lycoris(layer, shape, kind, settings, arguments):
    network, layers, theirs, pairs = twins(layer, kind, settings, arguments)
    values = torch.randn(shape)
    results = []
    for side, adapted in enumerate(layers):
        with network.bound():
            (output := adapted(x := values.clone().requires_grad_())).sin().sum().backward()
        results.append([output, x.grad, *(pair[side].grad for pair in pairs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert network.file_tensors()["name.alpha"].item() == pytest.approx(theirs.alpha.item())


@pytest.mark.parametrize(("kind", "settings", "arguments"), KINDS, ids=str)
@pytest.mark.parametrize("share", [0.5, 2])
def test_a_change_beyond_the_limit_shrinks_to_it(kind, settings, arguments, share):
    def change(limit):
        network, (layer, _), *_ = twins(LAYERS[1][0], kind, settings | {"max_weight_norm": limit}, arguments)
        network.constrain()
        with network.bound(), torch.no_grad():
            return layer(torch.eye(24)) - layer.base(torch.eye(24))

    free = change(0)
    torch.testing.assert_close(change(share * free.norm().item()), min(share, 1) * free, atol=1e-5, rtol=1e-4)


@given(st.integers(1, 5000), st.integers(0, 70))
def test_sizes_are_factorised_as_in_lycoris(size, factor):
    assert factorise(size, factor) == factorization(size, factor or -1)


def test_dropout_masks_are_fair_and_independent():
    masks = kept(torch.arange(400), 500, 0.3).float()
    assert masks.mean().item() == pytest.approx(0.7, abs=0.005)
    for rows in (masks, masks.T):
        assert (torch.corrcoef(rows) - torch.eye(len(rows))).abs().max() < 0.27  # five deviations
    assert (masks == kept(torch.arange(400), 500, 0.3, salt=1)).float().mean().item() == pytest.approx(0.58, abs=0.01)


@pytest.mark.parametrize("name", ["network_dropout", "rank_dropout", "module_dropout"])
def test_dropout_has_kohyas_shape_and_scale_and_an_exact_gradient(name):
    network = adapter_on(
        holder := nn.ModuleDict({"layer": nn.Linear(8, 8).requires_grad_(False)}), rank=8, **{name: 0.25}
    )
    for weight in network.parameters.values():
        weight.data.copy_(torch.eye(8))
    layer = holder["layer"]
    x = torch.ones(500, 6, 8, requires_grad=True)
    with network.bound():
        network.drop_out(torch.arange(500))
        mask = layer(x) - layer.base(x)
        mask.sum().backward()
    torch.testing.assert_close(x.grad, mask.detach(), atol=1e-5, rtol=0)
    mask = mask.detach().round(decimals=3)
    assert mask.unique().tolist() == pytest.approx([0, 1 if name == "module_dropout" else 4 / 3], abs=1e-3)
    assert (mask == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    varies = [bool((mask != mask.select(axis, 0).unsqueeze(axis)).any()) for axis in range(3)]
    assert varies == [True, name == "network_dropout", name != "module_dropout"]
    with network.bound():  # samples and validation
        torch.testing.assert_close(layer(x) - layer.base(x), torch.ones_like(x))


def test_dropout_does_not_depend_on_how_a_batch_is_split(data, models):
    chances = {"network_dropout": 0.3, "rank_dropout": 0.3, "module_dropout": 0.3}
    trainer, (batch,) = ready(make_job(data, models["sdxl"], steps=1, batch_size=4, train_text_encoder=True, **chances))
    trainer.adapter.flat.data.normal_(0, 0.05)
    whole = trainer.run_pass(batch)
    assert sum(map(trainer.run_pass, batch.split(1))).item() == pytest.approx(whole.item(), rel=1e-5)
    assert trainer.run_pass(
        replace(batch, conditions={"geometry": batch.conditions["geometry"]})
    ).item() != pytest.approx(whole.item(), rel=1e-4)


def test_a_norm_learns_as_its_own_weights_would(data, models):
    full, (batch,) = ready(make_job(data, models["sd15"], steps=1, mode="full"))
    lora, _ = ready(make_job(data, models["sd15"], steps=1, train_norms=True))
    for trainer in (full, lora):
        trainer.run_pass(batch)
    compared = 0
    for name, weight in full.adapter.parameters.items():
        path, _, kind = name.removeprefix("denoiser.").rpartition(".")
        if (offset := lora.adapter.parameters.get(f"lora_unet_{path.replace('.', '_')}.{kind[0]}_norm")) is not None:
            torch.testing.assert_close(offset.grad, weight.grad, atol=1e-6, rtol=1e-3)
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_a_filter_picks_layers_and_may_split_fused_ones(data, models, mode):
    chosen = {"mode": mode, "layer_filter": "attn1.to_q, attn2, not up_blocks"}
    stepper, (batch,) = ready_to_step(make_job(data, models["sd15"], steps=1, **chosen))
    trainer = stepper.trainer
    stepper.step([batch], 1)
    names = [name.replace(".", "_") for name in trainer.adapter.parameters]
    assert any("attn1_to_q" in name for name in names)
    assert all(("attn1_to_q" in name or "attn2" in name) and "up_blocks" not in name for name in names)
    with pytest.raises(TagloomError, match="leaves no layer"):
        ready(make_job(data, models["sd15"], mode=mode, layer_filter="nowhere"))


@pytest.mark.parametrize("mode", ["lokr", "full"])
def test_the_file_has_the_precision_that_was_asked_for(tmp_path, data, models, mode):
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=1, mode=mode, save_precision="bf16"))
    weights = {name: t for name, t in load_file(run.result).items() if t.dim() and "first_stage" not in name}
    assert {tensor.dtype for tensor in weights.values() if tensor.is_floating_point()} == {torch.bfloat16}

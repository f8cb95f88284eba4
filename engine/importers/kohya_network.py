"""kohya's network module and its arguments, LyCORIS's among them."""

from typing import Any

from ..weights.lora_file import factorise
from .own_settings import is_from_tagloom
from .translation import Translation

ARGUMENT = "network_args."
_NETWORK_KEYS = ("network_module", "network_dim", "network_alpha", "network_args", "unet_lr", "text_encoder_lr")
_LORA_MODULES = ("networks.lora", "networks.lora_flux", "networks.lora_anima")
_MODES = {"lora": "lora", "locon": "lora", "lokr": "lokr", "loha": "loha"}
_PRESETS = ("full", "full-lin", "attn-mlp", "attn-only")
# LyCORIS finds the outermost layers by names that kohya's SDXL lacks.
_NOT_IN_SDXL = "not label_emb, not unet_time_embed_, not input_blocks_0_0, not unet_out_2"
_CONVOLUTION_WIDTHS = (320, 640, 960, 1280, 1920, 2560)


def has_network(recipe: Translation) -> bool:
    return any(recipe.take(key) for key in _NETWORK_KEYS)


def put_network(recipe: Translation) -> None:
    for argument in _listed(recipe.take("network_args", [])):
        name, _, value = argument.partition("=")
        recipe.source[ARGUMENT + name.strip()] = value.strip(" \"'")
    module = recipe.word("network_module", "networks.lora")
    is_lycoris = module == "lycoris.kohya"
    if is_lycoris:
        recipe.choose(ARGUMENT + "algo", "mode", _MODES, "lora")
    elif module in ("networks.lokr", "networks.loha"):
        recipe.put("mode", module.removeprefix("networks."), "network_module")
    elif module not in _LORA_MODULES:
        recipe.refuse("network_module")
    if "mode" not in recipe.settings:
        recipe.put("mode", "lora", "network_module")
    recipe.copy("network_dim", "rank", 4)
    _put_alpha(recipe, "network_alpha", "alpha", "rank", 1)
    recipe.copy_if_on(initial_lora="network_weights", max_weight_norm="scale_weight_norms")
    if recipe.is_on("dim_from_weights") and "initial_lora" in recipe.settings:
        recipe.settings.pop("rank", None)
    recipe.copy_if_on(network_dropout="network_dropout")
    recipe.copy_if_on(network_dropout=ARGUMENT + "dropout")
    recipe.copy_if_on(rank_dropout=ARGUMENT + "rank_dropout", module_dropout=ARGUMENT + "module_dropout")
    recipe.copy_if_on(lora_plus=ARGUMENT + "loraplus_lr_ratio", train_norms=ARGUMENT + "train_norm")
    recipe.ignore(f"{ARGUMENT}verbose {ARGUMENT}bypass_mode {ARGUMENT}split_qkv")
    recipe.require(ARGUMENT + "train_blocks", "all")
    if recipe.is_on(ARGUMENT + "dora_wd"):
        recipe.put("dora", True, ARGUMENT + "dora_wd")
        if recipe.is_on(ARGUMENT + "wd_on_output", True):  # ours is along the input axis
            recipe.refuse(ARGUMENT + "dora_wd")
    recipe.ignore(ARGUMENT + "wd_on_output")
    if is_lycoris:
        _put_lycoris(recipe)
    elif recipe.is_on(ARGUMENT + "conv_dim"):
        recipe.copy(ARGUMENT + "conv_dim", "conv_rank")
        _put_alpha(recipe, ARGUMENT + "conv_alpha", "conv_alpha", "conv_rank", 1)
    else:
        recipe.ignore(ARGUMENT + "conv_alpha")
    if recipe.settings["mode"] == "lokr":
        recipe.put("lokr_factor", max(recipe.number(ARGUMENT + "factor"), 0), ARGUMENT + "factor")
        recipe.copy_if_on(lokr_full_matrix=ARGUMENT + "full_matrix", lokr_decompose_both=ARGUMENT + "decompose_both")
    if recipe.family == "flux" and not is_from_tagloom(recipe):  # its blocks' modulation layers too
        recipe.put("layers", "all")
        recipe.put("layer_filter", "transformer_blocks")


def _put_alpha(recipe: Translation, key: str, name: str, rank_name: str, default: float) -> None:
    """An alpha of 0 stands for the rank."""
    if alpha := recipe.number(key, default) or recipe.settings.get(rank_name):
        recipe.put(name, alpha, key)


def _put_lycoris(recipe: Translation) -> None:
    if (preset := recipe.word(ARGUMENT + "preset", "full")) not in _PRESETS:
        recipe.refuse(ARGUMENT + "preset")
    if preset == "full":
        recipe.copy(ARGUMENT + "conv_dim", "conv_rank", recipe.settings.get("rank"))
        _put_alpha(recipe, ARGUMENT + "conv_alpha", "conv_alpha", "conv_rank", recipe.settings.get("alpha", 1))
    recipe.ignore(f"{ARGUMENT}conv_dim {ARGUMENT}conv_alpha")
    if preset.startswith("full") and not recipe.is_flow:
        recipe.put("layers", "all", ARGUMENT + "preset")
        recipe.put("layer_filter", _NOT_IN_SDXL, ARGUMENT + "preset")
    if preset == "attn-only":
        recipe.put("layer_filter", "attn1, attn2", ARGUMENT + "preset")
    if not recipe.settings.get("rank_dropout"):
        recipe.ignore(ARGUMENT + "rank_dropout_scale")
    elif recipe.settings["mode"] == "lora":  # there it drops outputs, and not ranks
        recipe.refuse(ARGUMENT + "rank_dropout")
    if not _would_use_tucker(recipe):
        recipe.ignore(f"{ARGUMENT}use_tucker {ARGUMENT}use_cp")


def _would_use_tucker(recipe: Translation) -> bool:
    """Only convolutions do, and in a LoKr only those whose second matrix is split."""
    rank = recipe.settings.get("conv_rank")
    if not rank or recipe.settings["mode"] != "lokr":
        return bool(rank)
    factor = recipe.number(ARGUMENT + "factor")
    widest = max(factorise(width, int(max(factor, 0)))[1] for width in _CONVOLUTION_WIDTHS)
    return rank < widest / 2 and not recipe.is_on(ARGUMENT + "full_matrix")


def _listed(value: Any) -> list[str]:
    if isinstance(value, list):
        return list(map(str, value))
    return str(value).split()

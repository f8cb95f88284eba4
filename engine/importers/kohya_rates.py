"""kohya's learning rates, which also decide what is trained: a rate of 0 freezes its network."""

from .translation import Translation

_SDXL_KEYS = ("learning_rate_te1", "learning_rate_te2")


def put_rates(recipe: Translation, is_network: bool) -> None:
    rate = recipe.number("learning_rate", 2e-6)
    recipe.put("learning_rate", rate, "learning_rate")
    if is_network:
        _put_network_rates(recipe, rate)
    else:
        _put_fine_tuning_rates(recipe, rate)
    recipe.ignore("learning_rate_te* stop_text_encoder_training train_text_encoder text_encoder_lr")


def _put_network_rates(recipe: Translation, rate: float) -> None:
    if isinstance(listed := recipe.source.get("text_encoder_lr"), list):  # one for each encoder
        recipe.source["text_encoder_lr"] = next(iter(listed), None)
        if listed != listed[:1] * len(listed):
            recipe.refuse("text_encoder_lr")
    unet_rate = recipe.number("unet_lr", rate)
    text_rate = recipe.number("text_encoder_lr", rate)
    if unet_rate == text_rate == 0:  # kohya_ss then passes on neither
        text_rate = rate
    elif unet_rate == 0:  # Tagloom cannot train the text encoders alone
        recipe.refuse("unet_lr")
    elif recipe.is_on("unet_lr"):
        recipe.put("learning_rate", unet_rate, "unet_lr")
    # FLUX's cache holds only T5's outputs while CLIP trains.
    is_cached = recipe.is_flow and recipe.family != "flux" and recipe.is_on("cache_text_encoder_outputs")
    if recipe.is_on("network_train_unet_only") or is_cached:
        recipe.put("train_text_encoder", False, "network_train_unet_only")
    elif recipe.take("text_encoder_lr") is None:
        _put_text_rate(recipe, text_rate, "network_train_unet_only")
    else:
        _put_text_rate(recipe, text_rate, "text_encoder_lr")


def _put_fine_tuning_rates(recipe: Translation, rate: float) -> None:
    """train_db.py trains the text encoder unless it is told to stop. The other scripts need train_text_encoder."""
    is_sdxl = recipe.family == "sdxl" or any(recipe.source.get(key) is not None for key in _SDXL_KEYS)
    has_dreambooth_keys = any(key in recipe.source for key in ("learning_rate_te", "stop_text_encoder_training"))
    is_dreambooth = has_dreambooth_keys and not (is_sdxl or recipe.is_flow or recipe.take("in_json"))
    last_step = recipe.number("stop_text_encoder_training") if is_dreambooth else 0
    if recipe.is_flow or not recipe.is_on("train_text_encoder", is_dreambooth):
        recipe.put("train_text_encoder", False, "train_text_encoder")
        return
    if last_step < 0:
        recipe.put("train_text_encoder", False, "stop_text_encoder_training")
        return
    if last_step:
        recipe.copy("stop_text_encoder_training", "text_encoder_steps")
    keys = _SDXL_KEYS if is_sdxl else ("learning_rate_te",)
    rates = {key: recipe.number(key, rate) for key in keys}
    text_rate = next(filter(None, rates.values()), 0)
    _put_text_rate(recipe, text_rate, "train_text_encoder", *keys)
    given = [key for key in keys if key in recipe.source]
    if len(set(rates.values())) > 1:  # Tagloom has one rate for both
        recipe.refuse(next((key for key in given if rates[key] != text_rate), given[-1]))


def _put_text_rate(recipe: Translation, text_rate: float, *keys: str) -> None:
    recipe.put("train_text_encoder", text_rate != 0, *keys)
    if text_rate and text_rate != recipe.settings.get("learning_rate"):
        recipe.put("text_encoder_lr", text_rate, *([key for key in keys if key in recipe.source] or keys))

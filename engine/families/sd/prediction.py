"""What a Stable Diffusion checkpoint predicts. One that learnt anything but the noise or v is refused."""

import re
from pathlib import Path

from ...errors import TagloomError
from ...files import read_text
from ...settings import TrainSettings
from ...weights.listing import Shapes
from ..checkpoint import Config, read_json, untrainable
from .variants import SCHEDULE

_EDM = "an EDM model (Playground, CosXL)"
_FLOW = "a Stable Diffusion model that was retrained for flow matching"
_PREDICTIONS = {"epsilon": "epsilon", "eps": "epsilon", "v": "v_prediction", "v_prediction": "v_prediction"}
_BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")


def file_schedule(path: Path, shapes: Shapes, metadata: dict[str, str]) -> Config:
    """Without a prediction_type where nothing says that it is v."""
    beside = path.with_suffix(".yaml")  # how the webuis are told
    yaml = re.sub(r"#.*", "", read_text(beside)) if beside.is_file() else ""
    if any(key.startswith("edm_") for key in shapes) or re.search(r"EDMScaling|EDMcNoise", yaml):
        raise untrainable(_EDM, path)
    said = [metadata.get("modelspec.prediction_type"), metadata.get("modelspec.predict_key")]
    said += re.findall(r"(?m)^\s*parameterization:\s*[\"']?(\w+)", yaml)
    predictions = {_prediction(word, path) for word in said if word}
    if "v_pred" in shapes:
        return SCHEDULE | {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in shapes}
    if "v_prediction" in predictions or re.search(r"\.VScaling\b", yaml):
        return SCHEDULE | {"prediction_type": "v_prediction"}
    return dict(SCHEDULE)


def folder_schedule(path: Path) -> Config:
    stored = read_json(path / "scheduler" / "scheduler_config.json")
    kind = str(stored.get("_class_name", "an unnamed scheduler"))
    if "EDM" in kind or stored.get("timestep_type") == "continuous" or _has_normalised_latents(path):
        raise untrainable(_EDM, path)
    if "FlowMatch" in kind or stored.get("use_flow_sigmas"):
        raise untrainable(_FLOW, path)
    betas = stored.get("beta_schedule")
    if not betas:
        raise untrainable(f"a model for {kind}", path)
    if betas not in _BETA_SCHEDULES:
        raise untrainable(f"a model with the noise schedule '{betas}'", path)
    schedule: Config = SCHEDULE | {name: stored[name] for name in SCHEDULE if name in stored}
    schedule["prediction_type"] = _prediction(stored.get("prediction_type", "epsilon"), path)
    for name in ("rescale_betas_zero_snr", "trained_betas"):
        if stored.get(name) is not None:
            schedule[name] = stored[name]
    return schedule


def check_prediction(prediction: str, settings: TrainSettings) -> None:
    if prediction == "epsilon" and settings.zero_terminal_snr:
        raise TagloomError("zero_terminal_snr needs a model that predicts v. Turn it off, or set prediction.")
    if prediction == "epsilon" and settings.scale_v_loss:
        raise TagloomError("scale_v_loss needs a model that predicts v. Turn it off, or set prediction.")


def _prediction(word: object, path: Path) -> str:
    name = str(word).lower().replace("-", "_")
    if name not in _PREDICTIONS:
        raise untrainable(f"a model that predicts '{word}'", path)
    return _PREDICTIONS[name]


def _has_normalised_latents(path: Path) -> bool:
    """They give Playground away when its scheduler was swapped."""
    config = path / "vae" / "config.json"
    return config.is_file() and bool(read_json(config).get("latents_mean"))

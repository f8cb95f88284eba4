"""Nodes for the tests alone. Probe writes down what the host makes of an image, a prompt and a timestep."""

import json
from functools import partial

import torch
from comfy import model_detection, sample, samplers
from comfy.text_encoders import llama
from safetensors.torch import load_file, save_file


class Probe:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        kinds = {"model": "MODEL", "vae": "VAE", "given": "STRING", "found": "STRING"}
        return {
            "required": {name: (kind, {}) for name, kind in kinds.items()},
            "optional": {"text": ("CONDITIONING", {})},
        }

    def run(self, model, vae, given, found, text=None):
        inputs = load_file(given)
        text = text or [[inputs["states"], {"pooled_output": inputs["pooled"], "guidance": 1.0}]]
        latents = vae.encode(inputs["pixels"])
        sigma = inputs["sigma"] if "sigma" in inputs else model.get_model_object("model_sampling").sigma(inputs["time"])
        sigmas = torch.tensor([sigma, 0])
        euler = samplers.sampler_object("euler")
        read = {}

        def note(apply, call):
            read["read"] = call["c"]["c_crossattn"]  # the text as the denoiser gets it
            return apply(call["input"], call["timestep"], **call["c"])

        (model := model.clone()).set_model_unet_function_wrapper(note)
        denoised = sample.sample_custom(
            model, inputs["noise"].view_as(latents), 1, euler, sigmas, text, text, latents, disable_pbar=True
        )
        scaled = model.model.process_latent_in
        # Anima's VAE makes a film of one frame.
        results = {name: scaled(t).squeeze(2) for name, t in (("latents", latents), ("denoised", denoised))}
        results |= read | {"states": text[0][0], "pooled": text[0][1].get("pooled_output")}
        save_file({name: t.float().contiguous().clone() for name, t in results.items() if t is not None}, found)
        return ()


class Layout:
    """The names and shapes of the network that the host builds for a file with these."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"shapes": ("STRING", {})}}

    def run(self, shapes):
        with torch.device("meta"):
            weights = {key: torch.empty(shape) for key, shape in json.loads(shapes).items()}
        model = model_detection.model_config_from_unet(weights, "").get_model(weights, device=torch.device("meta"))
        return {"ui": {"shapes": [{key: list(t.shape) for key, t in model.diffusion_model.state_dict().items()}]}}


# The host knows an encoder by its width, and fixes its other sizes. These are narrowed, to fit a small machine.
if hasattr(llama, "Qwen3VL_4BConfig"):
    from comfy.text_encoders import qwen3vl

    NARROW = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    llama.Qwen3_4BConfig = partial(llama.Qwen3_4BConfig, **NARROW)
    qwen3vl.QWEN3VL_CONFIGS["qwen3vl_4b"] = partial(llama.Qwen3VL_4BConfig, **NARROW)
    tower = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "deepstack_visual_indexes": [0], "num_heads": 1}
    qwen3vl.QWEN3VL_VISION["qwen3vl_4b"] = tower


def with_counted_blocks(detect, weights, prefix, *more, **named):
    """Some hosts take every Anima to have 28."""
    config = detect(weights, prefix, *more, **named)
    if config and config.get("image_model") == "anima":
        config["num_blocks"] = model_detection.count_blocks(list(weights), prefix + "blocks.{}.")
    return config


model_detection.detect_unet_config = partial(with_counted_blocks, model_detection.detect_unet_config)
NODE_CLASS_MAPPINGS = {"Probe": Probe, "Layout": Layout}

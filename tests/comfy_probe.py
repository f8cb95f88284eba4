"""A node for the tests alone. It writes down what the host makes of an image, a prompt and a timestep."""

import torch
from comfy import sample, samplers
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
        denoised = sample.sample_custom(
            model, inputs["noise"], 1, euler, sigmas, text, text, latents, disable_pbar=True
        )
        scaled = model.model.process_latent_in
        results = {"latents": scaled(latents), "denoised": scaled(denoised), "states": text[0][0]}
        results["pooled"] = text[0][1]["pooled_output"]
        save_file({name: tensor.float().contiguous() for name, tensor in results.items()}, found)
        return ()


NODE_CLASS_MAPPINGS = {"Probe": Probe}

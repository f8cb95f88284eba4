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
        results |= read | {"states": text[0][0], "pooled": text[0][1]["pooled_output"]}
        save_file({name: t.float().contiguous().clone() for name, t in results.items() if t is not None}, found)
        return ()


NODE_CLASS_MAPPINGS = {"Probe": Probe}

"""Seconds per LoRA step: Tagloom's worker against a plain diffusers + peft loop on the same model and photographs."""

import json
import random
import shutil
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import skimage.data
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig
from PIL import Image
from transformers import CLIPTextModel, CLIPTokenizer

from tagloom.engine.dataset.buckets import fit
from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.models.family import open_model
from tagloom.engine.models.finder import find_checkpoint
from tagloom.engine.models.sd.blank import blank_configs, write_blank_model
from tagloom.engine.runs.job import Job
from tagloom.engine.runs.setup import create_run, plan_job
from tagloom.engine.runs.worker import Worker
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.hardware import choose_hardware

STEPS, WARM_STEPS, RANK = 20, 10, 16
# The photographs ship with scikit-image. The captions are model-labelled.
PHOTOGRAPHS = {
    "astronaut": "a photo of an astronaut, orange suit, smile, flag, helmet, portrait",
    "chelsea": "a photo of a cat, tabby, green eyes, close-up, whiskers",
    "coffee": "a photo of a cup of coffee, red saucer, spoon, wooden table, from above",
    "rocket": "a photo of a rocket, launch pad, towers, dusk, lights",
    "camera": "a photo of a man with a camera, tripod, coat, lawn, black and white",
}
ADAPTED = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"]


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[str, str, float, float]]:
    data, folder, file = scratch / "data", scratch / "model", scratch / "sd15.safetensors"
    data.mkdir()
    for name, caption in PHOTOGRAPHS.items():
        Image.fromarray(getattr(skimage.data, name)()).convert("RGB").save(data / f"{name}.jpg", quality=95)
        (data / f"{name}.txt").write_text(caption, encoding="utf-8")
    write_models(folder, file, options)
    resolution = 64 if options.tiny else 512 if torch.cuda.is_available() else 256
    settings = TrainSettings(
        model=str(file), steps=STEPS, rank=RANK, resolution=resolution, gradient_checkpointing=False
    )
    job = plan_job(CaptionSet.from_settings({"data": data, "shuffle_tags": True}), settings)
    case = f"SD 1.5 LoRA, {resolution} px, batch 1, {choose_hardware(settings).describe()}"
    yield case, "s/step", ours(scratch / "run", job), plain_loop(folder, job)


def write_models(folder: Path, file: Path, options: Namespace) -> None:
    write_blank_model(folder, "sd15", blank_configs("sd15", options.tiny), torch.float16)
    if options.vae:
        shutil.rmtree(folder / "vae")
        AutoencoderKL.from_pretrained(options.vae).save_pretrained(folder / "vae")
    model = open_model(find_checkpoint(str(folder)), TrainSettings())
    model.load(torch.device("cpu"), torch.float16, torch.float16)
    model.export(file, False, {})


def ours(folder: Path, job: Job) -> float:
    with Worker(run := create_run(folder, job)) as worker:
        for _ in worker.follow():
            pass
    events = [json.loads(line) for line in run.events.read_text(encoding="utf-8").splitlines()]
    timed = [event for event in events if event["event"] == "losses" and event["first_step"] > WARM_STEPS]
    return statistics.fmean(event["seconds"] / len(event["values"]) for event in timed)


def plain_loop(folder: Path, job: Job) -> float:
    """With cached latents and SDPA, on the same images in the same order."""
    hardware = choose_hardware(job.settings)
    device, dtype = hardware.device, hardware.dtype
    vae = AutoencoderKL.from_pretrained(folder / "vae").to(device, torch.float32)
    text = CLIPTextModel.from_pretrained(folder / "text_encoder").to(device, dtype).requires_grad_(False)
    unet = UNet2DConditionModel.from_pretrained(folder / "unet").to(device, dtype).requires_grad_(False)
    tokenizer, scheduler = (
        CLIPTokenizer.from_pretrained(folder / "tokenizer"),
        DDPMScheduler.from_pretrained(folder / "scheduler"),
    )
    unet.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=ADAPTED))
    trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer, examples, latents = torch.optim.AdamW(trained, 1e-4), job.captions.dataset.examples, []
    for example, framing in zip(examples, job.framings, strict=True):
        pixels = torch.from_numpy(np.array(fit(Image.open(example.path), framing))).permute(2, 0, 1)[None] / 127.5 - 1
        with torch.no_grad():
            latents.append(vae.encode(pixels.to(device)).latent_dist.sample() * 0.18215)
    seconds = []
    for _, samples in zip(range(STEPS), job.plan.batches(0), strict=False):
        start, clean, caption = time.perf_counter(), latents[samples.rows[0]], examples[samples.rows[0]].caption
        prompt = ", ".join([caption.main, *random.sample(caption.tags, len(caption.tags))])
        ids = tokenizer(prompt, padding="max_length", truncation=True, return_tensors="pt").input_ids.to(device)
        noise, times = torch.randn_like(clean), torch.randint(1000, (1,), device=device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            prediction = unet(scheduler.add_noise(clean, noise, times), times, text(ids)[0]).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start)
    return statistics.fmean(seconds[WARM_STEPS:])

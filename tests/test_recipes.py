"""Other trainers' recipes. The files here are small ones of our own, in their formats."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, make_run, train_here, write

from tagloom.engine.errors import TagloomError
from tagloom.engine.importers.reading import read_recipe
from tagloom.engine.runs.reusing import trains_alike
from tagloom.engine.runs.run import Run
from tagloom.engine.settings import SETTINGS

SECTIONS = """
[network_arguments]
network_module = "lycoris.kohya"
network_dim = 32
network_args = ["algo=lokr", "factor=8", "conv_dim=8", "full_matrix=True", "module_dropout=0.1"]

[optimizer_arguments]
optimizer_type = "pytorch_optimizer.CAME"
optimizer_args = ["weight_decay=0.05", "betas=(0.9, 0.99, 0.999)"]
unet_lr = 2e-4
text_encoder_lr = 5e-5
lr_scheduler = "cosine_with_restarts"
lr_scheduler_num_cycles = 3
lr_warmup_steps = 0.05

[training_arguments]
resolution = "1024,1024"
enable_bucket = true
bucket_no_upscale = true
max_train_epochs = 12
max_train_steps = 99
save_every_n_epochs = 2
shuffle_caption = true
keep_tokens = 2
max_token_length = 225
loss_type = "huber"
multires_noise_iterations = 6
ip_noise_gamma = 0.1
xformers = true
logging_dir = "logs"
max_data_loader_n_workers = 8
color_aug = false
"""
GUI = {
    "LoRA_type": "Standard",
    "optimizer": "Prodigy",
    "optimizer_args": '"d_coef=2" "weight_decay=0.1"',
    "learning_rate": 1.0,
    "unet_lr": "1",
    "text_encoder_lr": 0,
    "network_dim": 16,
    "network_alpha": 8,
    "conv_dim": 4,
    "epoch": "10",
    "max_train_steps": "",
    "lr_scheduler": "cosine",
    "lr_warmup": 10,
    "max_resolution": "768,768",
    "noise_offset_type": "Multires",
    "noise_offset": 0.05,
    "multires_noise_iterations": 8,
    "additional_parameters": "--max_grad_norm=0 --log_prefix x",
}
TOOLKIT = """
job: extension
config:
  name: mine
  process:
    - type: sd_trainer
      trigger_word: "007"
      network: {type: lora, linear: 8, linear_alpha: 2}
      save: {dtype: bf16, save_every: 100}
      datasets:
        - {folder_path: pictures, caption_dropout_rate: 0.05, shuffle_tokens: false, resolution: [512, 1024]}
      train: {steps: 900, optimizer: adamw8bit, lr: 1e-4, ema_config: {use_ema: true, ema_decay: 0.99}}
      model: {name_or_path: flux.safetensors, is_flux: true, quantize: true}
      sample: {sample_every: 50, width: 768, seed: 42, neg: blur, prompts: ["[trigger] on a tram --d 1"]}
"""


def read(folder, name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    return read_recipe(write(folder, {name: text}) / name)


def holds(imported, **expected):
    assert {name: imported.settings.get(name) for name in expected} == expected


def test_a_training_toml_in_sections(tmp_path):
    imported = read(tmp_path, "r.toml", SECTIONS)
    holds(
        imported, mode="lokr", rank=32, alpha=1, conv_rank=8, lokr_factor=8, lokr_full_matrix=True, module_dropout=0.1
    )
    holds(imported, optimizer="came", weight_decay=0.05, optimizer_args="betas=0.9,0.99,0.999", learning_rate=2e-4)
    holds(imported, train_text_encoder=True, text_encoder_lr=5e-5, schedule_cycles=3, warmup_share=0.05)
    holds(imported, resolution=1024, upscale=False, epochs=12, steps=None, save_every_epochs=2, keep_tags=1)
    holds(imported, loss="pseudo_huber", huber_schedule="snr", input_perturbation=0.1, max_tokens=225)
    assert imported.not_honoured == []
    assert imported.no_effect == [
        "color_aug",
        "logging_dir",
        "max_data_loader_n_workers",
        "max_train_steps",
        "xformers",
    ]
    flat = "\n".join(line for line in SECTIONS.splitlines() if not line.startswith("["))
    assert read(tmp_path, "flat.toml", flat) == imported


def test_kohyas_defaults_hold_where_its_file_is_silent(tmp_path):
    imported = read(tmp_path, "r.toml", 'network_module = "networks.lora"\nresolution = 512\noptimizer_type = "Lion"')
    holds(imported, rank=4, alpha=1, train_text_encoder=True, learning_rate=2e-6, steps=1600, warmup_steps=0)
    holds(imported, weight_decay=0, fixed_size="512x512", max_tokens=75, shuffle_tags=False)


def test_the_form_of_kohya_ss_holds_fields_that_it_does_not_pass_on(tmp_path):
    imported = read(tmp_path, "r.json", GUI)
    holds(imported, conv_rank=None, noise_offset=None, multires_noise_iterations=8, train_text_encoder=False)
    holds(imported, epochs=10, warmup_share=0.1, max_grad_norm=0, resolution=768, weight_decay=0.1)
    holds(imported, optimizer_args="use_bias_correction=False safeguard_warmup=False d_coef=2")
    assert imported.not_honoured == []
    assert {"conv_dim", "noise_offset", "log_prefix"} <= set(imported.no_effect)
    holds(read(tmp_path, "r.json", GUI | {"LoRA_type": "Kohya LoCon"}), conv_rank=4, conv_alpha=1)


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("color_aug = true", "color_aug"),
        ("a_key_of_a_fork = 3", "a_key_of_a_fork"),
        ('optimizer_type = "os.system"', "optimizer_type"),
        ('network_module = "subprocess"', "network_module"),
        ('lr_scheduler_type = "this.Module"', "lr_scheduler_type"),
        ('optimizer_args = ["eps=open(1)"]', "optimizer_args"),
        ('network_args = ["block_dims=2,4"]', "network_args.block_dims"),
        ('network_args = ["dora_wd=True"]', "network_args.dora_wd"),
        ("network_alpha = -1", "network_alpha"),
        ('optimizer_type = "Prodigy"\nlearning_rate = 1\ntext_encoder_lr = 0.5', "text_encoder_lr"),
        ('dataset_config = "gone.toml"', "dataset_config"),
    ],
)
def test_what_would_change_the_result_is_named(tmp_path, line, key):
    assert read(tmp_path, "r.toml", f"network_dim = 4\n{line}").not_honoured == [key]


def test_training_waits_until_that_is_accepted_even_after_a_conversion(tagloom, tmp_path, data, models):
    recipe = write(tmp_path, {"r.toml": "network_dim = 2\ncolor_aug = true\nxformers = true"}) / "r.toml"
    (record,) = tagloom("recipe", recipe, "--json", "--out", tmp_path / "r.yaml").records
    assert (record["not_honoured"], record["no_effect"], record["settings"]["rank"]) == (["color_aug"], ["xformers"], 2)
    assert "nothing is overwritten" in tagloom("recipe", recipe, "--out", tmp_path / "r.yaml").err
    runs = []
    for config in (recipe, tmp_path / "r.yaml"):
        runs.append(Run(tmp_path / config.suffix[1:]))
        flags = ["--config", config, "--data", data, "--model", models["sd15"], "--out", runs[-1].folder, "--no_start"]
        assert "color_aug" in tagloom("train", *flags).err
        assert not runs[-1].folder.exists()
        assert tagloom("train", *flags, "--accept_recipe").code == 0
    assert trains_alike(runs[0], runs[1].job())
    assert runs[0].settings() == runs[1].settings()


def test_a_dataset_config_and_a_file_of_prompts_are_followed(tmp_path):
    subset = "[[datasets.subsets]]\nimage_dir = 'a'\nnum_repeats = 2"
    datasets = f"[general]\nenable_bucket = true\nbatch_size = 3\n[[datasets]]\nresolution = 512\n{subset}"
    write(tmp_path, {"d.toml": f"{datasets}\n[[datasets]]\nresolution = [768, 768]\n{subset}\nrandom_crop = true"})
    write(tmp_path, {"p.txt": "# a comment\na cat --w 640 --cn x.png --d 1\n"})
    text = "network_dim = 4\ndataset_config = 'd.toml'\nsample_prompts = 'p.txt'\nsample_every_n_epochs = 1"
    imported = read(tmp_path, "r.toml", text)
    holds(imported, data=str(tmp_path / "d.toml"), batch_size=3, resolution=768, more_resolutions="512")
    holds(imported, sample_prompts="a cat --w 640 --d 1", sample_every_epochs=1)
    assert imported.not_honoured == ["random_crop"]
    guarded = read_recipe(tmp_path / "r.toml", may_read=lambda path: False)
    holds(guarded, sample_prompts=None, batch_size=None)


def test_onetrainers_config_with_its_defaults_and_its_concepts(tagloom, tmp_path):
    write(tmp_path, {"a/1.png": IMAGE, "a/1.txt": "a, x", "a/in/2.png": IMAGE, "b/in/3.png": IMAGE, "b/in/3.txt": "b"})
    concepts = [
        {"path": str(tmp_path / "a"), "balancing": 2.0, "text": {"enable_tag_shuffling": True}},
        {"path": str(tmp_path / "b"), "include_subdirectories": True, "image": {"enable_random_hue": True}},
        {"path": "elsewhere", "enabled": False},
    ]
    config = {"training_method": "LORA", "model_type": "STABLE_DIFFUSION_XL_10_BASE", "resolution": "512,1024"}
    config |= {"optimizer": {"optimizer": "ADAMW_8BIT", "beta1": 0.8, "beta2": 0.9, "d0": 1}, "tensorboard": True}
    write(tmp_path, {"training_concepts/c.json": json.dumps(concepts)})
    for name, listed in (
        ("c.json", {"concepts": concepts}),
        ("x/c.json", {"concept_file_name": "training_concepts/c.json"}),
    ):
        imported = read(tmp_path, name, config | listed)
        holds(imported, rank=16, alpha=1, conv_rank=16, layers="all", learning_rate=3e-6, warmup_steps=200, epochs=100)
        holds(
            imported,
            optimizer="adamw8bit",
            optimizer_args="betas=0.8,0.9",
            text_encoder_epochs=30,
            more_resolutions="512",
        )
        assert imported.not_honoured == ["concepts.image.enable_random_hue"]
        records = tagloom("captions", "--config", tmp_path / name, "--epochs", 1, "--json").records
        assert [record["caption"] for record in records] == ["a, x", "a, x", "b"]


def test_ai_toolkits_job(tmp_path):
    imported = read(tmp_path, "r.yaml", TOOLKIT)
    holds(imported, rank=8, alpha=8, trigger="007", data="pictures", caption_dropout=0.05, shuffle_tags=False)
    holds(imported, resolution=1024, more_resolutions="512", steps=900, ema_decay=0.99, timestep_shift=1)
    holds(imported, sample_prompts="007 on a tram --w 768 --d 42 --d 1", sample_every=50, save_precision="bf16")
    assert (imported.not_honoured, imported.no_effect) == ([], ["model.quantize", "type"])
    with pytest.raises(TagloomError, match="types"):
        read(tmp_path, "r.yaml", TOOLKIT.replace("mine", "!!python/object/apply:os.getcwd []"))


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha": 2, "conv_rank": 2, "conv_alpha": 3, "dora": True, "rank_dropout": 0.1, "min_snr_gamma": 5},
        {"mode": "lokr", "lokr_factor": 4, "train_text_encoder": True, "text_encoder_lr": 1e-5, "loss": "huber"},
        {"optimizer": "lion", "optimizer_args": "betas=0.8,0.9", "schedule": "cosine", "multires_noise_iterations": 3},
    ],
    ids=str,
)
def test_a_trained_file_gives_its_settings_back(tmp_path, data, models, settings):
    imported = read_recipe(train_here(make_run(tmp_path / "run", data, models["sd15"], **settings)).result)
    holds(imported, rank=4, steps=3, learning_rate=1e-3, **{"train_text_encoder": False} | settings)
    assert imported.not_honoured == []


ODD = st.sampled_from([None, "", "x", "1e999", -1, 0, 1.5, 10**30, True, [], [1, "a"], {}, {"a": [None]}, "None", "--"])


@given(st.data())
def test_odd_values_never_crash_and_every_setting_is_valid(tmp_path_factory, drawn):
    concept = {"path": "a", "text": {"keep_tags_count": 1}, "image": {}, "balancing": 1}
    onetrainer = {"training_method": "LORA", "concepts": [concept], "samples": [{"prompt": "a", "width": 64}]}
    onetrainer |= {"optimizer": {"beta1": 0.9, "weight_decay": 0}, "resolution": "512", "ema": "GPU", "ema_decay": 0.9}
    kohya = GUI | {"network_module": "networks.lora", "network_args": [], "resolution": 512, "dataset_config": ""}
    content = json.loads(json.dumps(drawn.draw(st.sampled_from([GUI, kohya, onetrainer, yaml.safe_load(TOOLKIT)]))))
    holder = content
    while isinstance(inner := holder[key := drawn.draw(st.sampled_from(_keys(holder)))], dict | list) and inner:
        if drawn.draw(st.integers(0, 5)) == 0:
            break
        holder = inner
    holder[key] = drawn.draw(ODD)
    try:
        imported = read(tmp_path_factory.getbasetemp(), "odd.json", content)
    except TagloomError as error:
        assert error.problem.file
    else:
        assert all(SETTINGS[name].parse(value) == value for name, value in imported.settings.items())


def _keys(holder):
    return list(holder) if isinstance(holder, dict) else list(range(len(holder)))

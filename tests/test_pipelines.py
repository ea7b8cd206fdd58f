"""Each audit must draw the very samples that the trained pipeline draws, put together by hand."""

import copy
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gpucopy
from gpucopy.checkpoints.pipelines import sampling_dtype
from tests.images import scenes, write_folder
from tests.toy import sweep

diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
tiny = pytest.importorskip("tests.tiny_pipelines")
PROMPTS = ["a cat", "a dog", "an owl"]
COUNT = 6
STEPS = {"num_inference_steps": 2}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    np.save("train.npy", scenes(3))
    Path("prompts.txt").write_text("\n".join(PROMPTS))


@pytest.fixture
def audit(monkeypatch):
    """Sweeps run/. Returns the table's rows, with the samples that each checkpoint was judged by."""
    evaluated, evaluate = [], gpucopy.Reference.evaluate

    def keep(reference, *arguments):
        report = evaluate(reference, *arguments)
        evaluated.append({"features": report.images["generated"].features, "samples": report.samples})
        return report

    def run(*options, arguments=STEPS, **named):
        evaluated.clear()
        common = [f"--num-samples={COUNT}", "--sample-args", json.dumps(arguments), "--device=cpu"]
        _, rows = sweep(*common, *options, **named)
        return [row if row["error"] else row | evaluated.pop(0) for row in rows]

    monkeypatch.setattr(gpucopy.Reference, "evaluate", keep)
    return run


def assert_drawn_by(row, pipeline, argument=None, choices=PROMPTS, **arguments):
    """Draws the row's first batch again, as the manual tells users to."""
    assert row["error"] is None
    seed, batch_size = row["samples"][0].seed, row["samples"][0].batch_size
    groups = [sample.group for sample in row["samples"] if sample.seed == seed]
    assert groups == (list(choices if argument else [None]) * COUNT)[:batch_size]
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    torch.manual_seed(seed)
    images = pipeline(**({argument: groups} if argument else {"batch_size": batch_size}), **STEPS, **arguments).images
    expected = gpucopy.embed(np.stack(images), backbone="pixels", device="cpu")
    assert expected.std() > 0.02
    assert torch.equal(row["features"][:batch_size], expected)


def assert_all_differ(rows):
    assert len({row["features"].sum().item() for row in rows}) == len(rows)


def unchecked(pipeline, **components):
    pipeline = copy.deepcopy(pipeline)
    pipeline.register_modules(safety_checker=None, **components)
    return pipeline


def test_stable_diffusion_with_its_average_its_text_encoder_and_a_checker_that_flags_everything(audit):
    final = tiny.stable_diffusion()
    assert not np.any(final(PROMPTS, **STEPS).images[0])
    final.save_pretrained("run")
    trained, averaged, encoder = tiny.unet(), tiny.unet(), tiny.text_encoder()
    for folder, network in [("5/unet", trained), ("5/unet_ema", averaged), ("5/text_encoder", encoder)]:
        network.save_pretrained(f"run/checkpoint-{folder}")
    trained.save_pretrained("run/checkpoint-10/unet")
    torch.save({}, "run/checkpoint-10/optimizer.bin")

    rows = audit("--prompts=prompts.txt", arguments=STEPS | {"negative_prompt": "blurry"})
    assert [(row["step"], row["weights"]) for row in rows] == [
        (5, "text_encoder, unet_ema"),
        (10, "unet"),
        (None, "the pipeline as saved"),
    ]
    by_hand = unchecked(final, unet=averaged, text_encoder=encoder), unchecked(final, unet=trained), unchecked(final)
    for row, pipeline in zip(rows, by_hand, strict=True):
        assert_drawn_by(row, pipeline, "prompt", negative_prompt=["blurry"] * COUNT)
    assert_all_differ(rows)

    (row,) = audit("--ema=false", run="run/checkpoint-5", arguments=STEPS | {"prompt": "a cat"})
    assert_drawn_by(row, unchecked(final, unet=trained, text_encoder=encoder), "prompt", ["a cat"])


def test_lora_in_both_formats_over_a_base_that_loads_once(audit, monkeypatch):
    base = tiny.stable_diffusion()
    base.save_pretrained("base")
    by_hand = [unchecked(base) for _ in range(3)]
    text_layers = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]

    layers = tiny.add_lora(by_hand[0].unet), tiny.add_lora(by_hand[0].text_encoder, text_layers)
    base.save_lora_weights("run/checkpoint-1", *layers)
    save_file(by_hand[0].unet.state_dict(), "run/checkpoint-1/model.safetensors")  # Accelerate's own copy
    kohya = tiny.as_kohya("lora_unet", tiny.add_lora(by_hand[1].unet, alpha=1), alpha=1)
    kohya |= tiny.as_kohya("lora_te_text_model", tiny.add_lora(by_hand[1].text_encoder, text_layers, 1), alpha=1)
    save_file(kohya, "run/style-step00000002.safetensors")
    base.save_lora_weights("run", tiny.add_lora(by_hand[2].unet, ["to_v"]))

    # With no --prompts, the training images' captions are used.
    write_folder(Path("photos"), scenes(COUNT))
    for number in range(COUNT):
        Path(f"photos/{number}.txt").write_text(PROMPTS[number % 3])
    loads, load = [], diffusers.DiffusionPipeline.from_pretrained
    monkeypatch.setattr(
        diffusers.DiffusionPipeline, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k)
    )
    rows = audit("--pipeline=base", train="photos")
    assert ([row["step"] for row in rows], len(loads)) == ([1, 2, None], 1)
    for row, pipeline in zip(rows, by_hand, strict=True):
        assert_drawn_by(row, pipeline, "prompt")
    assert_all_differ(rows)


def test_sd3_with_a_trained_transformer_or_an_adapter(audit):
    base = tiny.stable_diffusion_3()
    base.save_pretrained("base")
    trained, adapted = copy.deepcopy(base), copy.deepcopy(base)
    trained.transformer = tiny.sd3_transformer()
    trained.transformer.save_pretrained("run/checkpoint-1/transformer")
    base.save_lora_weights("run/checkpoint-2", tiny.add_lora(adapted.transformer))
    Path("prompts.csv").write_text("id,prompt\n" + "".join(f"0,{prompt}\n" for prompt in PROMPTS))
    short = {"max_sequence_length": 4}
    rows = audit("--pipeline=base", "--prompts=prompts.csv", arguments=STEPS | short)
    for row, pipeline in zip(rows, (trained, adapted), strict=True):
        assert_drawn_by(row, pipeline, "prompt", **short)


def test_dit_gets_class_labels(audit):
    pipeline = tiny.dit()
    pipeline.save_pretrained("run")
    assert_drawn_by(audit("--classes=3")[0], pipeline, "class_labels", [0, 1, 2])
    Path("classes.jsonl").write_text('{"text": "a dog", "label": 207}\n{"text": "a cat", "label": 281}\n')
    assert_drawn_by(audit("--prompts=classes.jsonl")[0], pipeline, "class_labels", [207, 281])
    assert "994 of the prompts or classes got no sample" in audit()[0]["notes"]
    assert "class numbers" in audit("--prompts=prompts.txt")[0]["error"]


def test_an_unconditional_pipeline_with_pefts_adapter_diffusers_adapter_or_accelerates_state(audit):
    base = tiny.ddpm()
    base.save_pretrained("base")
    by_hand = [copy.deepcopy(base) for _ in range(3)]
    first = peft.get_peft_model(by_hand[0].unet, tiny.lora_config(["conv1"], modules_to_save=["conv_out"]))
    first.conv_out.modules_to_save["default"].bias.data += 0.3
    first.save_pretrained("run/checkpoint-1")
    second = peft.get_peft_model_state_dict(peft.get_peft_model(by_hand[1].unet, tiny.lora_config(["conv2"])))
    Path("run/checkpoint-2").mkdir()
    renamed = {key.replace("base_model.model", "unet"): value for key, value in second.items()}
    save_file(renamed, "run/checkpoint-2/pytorch_lora_weights.safetensors")
    by_hand[2].unet = tiny.plain_unet()
    Path("run/checkpoint-3").mkdir()
    save_file(tiny.plain_unet().state_dict(), "run/checkpoint-3/model.safetensors")
    average = diffusers.EMAModel(by_hand[2].unet.parameters())
    torch.save(average.state_dict(), "run/checkpoint-3/custom_checkpoint_0.pkl")

    rows = audit("--pipeline=base")
    for row, pipeline in zip(rows, by_hand, strict=True):
        assert_drawn_by(row, pipeline)
    assert_all_differ(rows)


def test_what_is_not_understood_is_an_error_and_leaves_the_base_as_it_was(audit):
    base = tiny.stable_diffusion()
    base.save_pretrained("base")
    adapter = tiny.add_lora(copy.deepcopy(base.unet))
    Path("run/checkpoint-1").mkdir(parents=True)
    for step in 2, 3, 7:
        base.unet.save_pretrained(f"run/checkpoint-{step}/unet")
    base.unet.save_pretrained("run/checkpoint-2/controlnet")
    torch.save({"shadow_params": [torch.ones(3)]}, "run/checkpoint-3/custom_checkpoint_0.pkl")
    save_file({f"transformer.{key}": value for key, value in adapter.items()}, "run/flux-step4.safetensors")
    dora = tiny.as_kohya("lora_unet", adapter, alpha=2) | {"lora_unet_conv_in.dora_scale": torch.ones(8)}
    save_file(dora, "run/dora-step5.safetensors")
    save_file({"<token>": torch.ones(1, 16)}, "run/learned_embeds-step-6.safetensors")

    *failed, last = audit("--pipeline=base", "--prompts=prompts.txt")
    reasons = [
        "holds no unet",
        "controlnet",
        "averaged weights",
        "not loaded whole",
        "not loaded whole",
        "do not match",
    ]
    for row, reason in zip(failed, reasons, strict=True):
        assert reason in row["error"]
    assert_drawn_by(last, unchecked(base), "prompt")
    assert "needs --prompts" in audit(run="base")[0]["error"]
    assert "--pipeline" in audit(run="run/checkpoint-7")[0]["error"]


def test_half_precision_and_nan(audit):
    pipeline = tiny.ddpm()
    pipeline.unet.conv_in.bias.data += 1e5  # more than float16 holds
    pipeline.save_pretrained("run")
    assert audit()[0]["error"] is None
    assert "NaN" in audit("--pipeline-dtype=float16")[0]["error"]


@pytest.mark.parametrize(
    ("capability", "has_transformer", "dtype"),
    [((9, 0), True, torch.bfloat16), ((9, 0), False, torch.float16), ((7, 5), True, torch.float16)],
)
def test_a_gpu_samples_in_half_precision(capability, has_transformer, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert sampling_dtype("auto", torch.device("cuda"), has_transformer) == dtype


@pytest.mark.parametrize(("base", "message"), [("prompts.txt", "from_single_file"), ("bsae", "neither a folder")])
def test_a_wrong_base_is_refused_at_once(base, message, capsys):
    assert sweep("--pipeline", base) == (2, [])
    assert message in capsys.readouterr().err


def test_the_manuals_fine_tuning_example_runs(audit, capsys):
    root = Path(__file__).parents[1]
    script = root / "scripts/finetune_lora.py"
    excerpt = (root / "docs/fine-tuning.md").read_text().split("```py\n")[1].split("```")[0]
    assert [line for line in excerpt.splitlines() if line not in script.read_text()] == ["..."]

    write_folder(Path("photos"), scenes(12, 40))
    example = runpy.run_path(str(script))
    example["pretrain"](images="photos", out="base", steps=2)
    example["finetune"](pipeline="base", images="photos", out="run", steps=2, every=2, samples=2)
    assert "step 2: copy rate 0%" in capsys.readouterr().out
    rows = audit("--pipeline=base", train="photos")
    assert [(row["step"], row["weights"]) for row in rows] == [(0, "LoRA on unet"), (2, "LoRA on unet")]
    assert_all_differ(rows)

"""Vision transformers from the hub, against the transformers library's own processors and models."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import checkpoint, refused, run, save_images
from PIL import Image

import common

transformers = pytest.importorskip("transformers")

SMALL = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8)
CROP = dict(do_center_crop=True, crop_size={"height": 32, "width": 32})
COLOURS = dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.1])
MODELS = {  # kind: (the class that is published, its processor, that processor's settings)
    "vit": ("ViTForImageClassification", "ViTImageProcessor", dict(size=32)),
    "deit": ("DeiTModel", "DeiTImageProcessor", dict(size=37, resample=3, **CROP, **COLOURS)),
    "dinov2": ("Dinov2Model", "BitImageProcessor", dict(size={"shortest_edge": 37}, **CROP, **COLOURS)),
    "dinov2_with_registers": (
        "Dinov2WithRegistersModel",
        "BitImageProcessor",
        dict(size={"shortest_edge": 32}, **CROP),
    ),
}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """hf:made/NAME is the folder made/NAME. Gives the list of files that were asked for."""
    asked = []

    def download(repository, name):
        asked.append(name)
        if Path(repository).is_dir() and not Path(repository, name).exists():
            raise pytest.importorskip("huggingface_hub.errors").RemoteEntryNotFoundError(
                name, response=mock.MagicMock()
            )
        return str(Path(repository, name).resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked


def publish(kind, **processing):
    """A tiny model with random weights, large enough to tell images apart."""
    model, processor, settings = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **SMALL, intermediate_size=32, initializer_range=0.2)
    getattr(transformers, model)(config).save_pretrained(f"made/{kind}")
    settings = {"image_processor_type": processor, **settings, **processing}
    Path(f"made/{kind}/preprocessor_config.json").write_text(json.dumps(settings))
    return Path("made", kind)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@torch.no_grad()
def theirs(folder, images):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    inputs = processor([Image.fromarray(image).convert("RGB") for image in images], return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[:, 0].numpy()


def ours(folder, dataset, *flags):
    run(f"embed --checkpoint hf:{folder.as_posix()} --workers 0 --out=out --dataset", dataset, *flags)
    with np.load("out/embeddings.npz") as file:
        features = file["features"]
    shutil.rmtree("out")
    return features


@pytest.mark.parametrize("kind", MODELS)
def test_features_are_the_librarys_own(kind):
    folder = publish(kind)
    photos = [noise(50, 77, 3), noise(79, 40, 3), noise(20, 27, 3), noise(32, 32, 3), noise(45, 60)]
    save_images("photos", photos)
    expected = theirs(folder, photos)
    assert expected.std(0).mean() > 0.05
    for cache_gb in (0, 1):
        np.testing.assert_allclose(ours(folder, "photos --cache-gb", cache_gb), expected, atol=1e-4)
    for array in (noise(3, 41, 58, 3), noise(3, 28, 28)):
        np.savez("array.npz", images=array)
        np.testing.assert_allclose(ours(folder, "array.npz"), theirs(folder, array), atol=1e-4)


def test_code_that_a_model_names_is_neither_fetched_nor_run(hub):
    folder = publish("dinov2")
    photos = noise(2, 40, 50, 3)
    save_images("photos", photos)
    expected = theirs(folder, photos)
    (folder / "custom.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w').close()\nclass Custom: pass\n")
    edit(folder / "config.json", auto_map={"AutoConfig": "custom.Custom", "AutoModel": "custom.Custom"})
    edit(folder / "preprocessor_config.json", auto_map={"AutoImageProcessor": "custom.Custom"})
    np.testing.assert_allclose(ours(folder, "photos"), expected, atol=1e-4)

    command = "embed --checkpoint hf:made/dinov2 --dataset photos"
    edit(folder / "preprocessor_config.json", image_processor_type="Custom")
    assert "hf:made/dinov2" in refused(command)
    edit(folder / "config.json", model_type="custom")
    assert "is a custom" in refused(command)
    assert set(hub) == {"config.json", "preprocessor_config.json", "model.safetensors"} and not Path("ran").exists()


def test_no_weight_is_left_random():
    edit(publish("vit") / "config.json", num_hidden_layers=2)
    with pytest.raises(common.UserError, match="lacks weights"):
        common.load_encoder("hf:made/vit")


@pytest.mark.parametrize("command", ["eval_transfer --protocol knn", "eval_disentangle --fast"])
def test_the_evaluations_use_the_models_preprocessing(command, tiny, monkeypatch):
    folder, seen = publish("dinov2"), []
    outputs = common.Encoder.outputs
    monkeypatch.setattr(common.Encoder, "outputs", lambda self, x: seen.append(outputs(self, x)) or seen[-1])
    run(command, "--checkpoint hf:made/dinov2 --out out --dataset", tiny)
    with np.load(tiny) as data:
        expected = torch.from_numpy(theirs(folder, data["x_test"]))
    assert (expected[:, None] - torch.cat(seen)).abs().amax(2).amin(1).max() < 1e-4


@pytest.mark.parametrize("script", ["simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "supervised"])
def test_a_trainer_starts_from_one_and_its_run_needs_no_hub(script, tiny, no_pictures):
    folder = publish("dinov2")
    x = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in COLOURS.values())
    expected = transformers.AutoModel.from_pretrained(folder)((x - mean) / std).last_hidden_state[:, 0]
    command = script, "--init hf:made/dinov2 --lr 1e-12 --out run --dataset", tiny
    run(*command, "--epochs 1")
    shutil.rmtree(folder)
    run(*command, "--epochs 2 --resume")
    assert checkpoint("run")["epoch"] == 2
    torch.testing.assert_close(common.load_encoder("run")(x), expected)


def test_a_saved_folder_opens_as_the_hub_s_copy_does():
    folder = publish("vit")
    x = torch.rand(2, 3, 32, 32)
    assert torch.equal(common.load_encoder(folder)(x), common.load_encoder("hf:made/vit")(x))
    (folder / "model.safetensors").rename(folder / "model.safetensors.index.json")
    assert "no model.safetensors. Its weights are pickled" in refused(
        "embed --dataset cdigits --checkpoint hf:made/vit"
    )
    edit(folder / "config.json", model_type="resnet")
    assert "is a resnet of transformers" in refused("embed --dataset cdigits --checkpoint hf:made/vit")
    edit(folder / "config.json", model_type="vit")
    (folder / "preprocessor_config.json").unlink()
    assert "has no preprocessor_config.json" in refused("embed --dataset cdigits --checkpoint", folder)

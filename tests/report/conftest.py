import h5py
import numpy as np
import pytest
from PIL import Image

from hookrun.cli import main

TINY_VIT = ("model.pretrained=false", "model.kwargs={depth:2,embed_dim:24,img_size:[32,48]}", "preprocess.size=[32,48]")


@pytest.fixture(scope="session")
def picture_sweep(tmp_path_factory):
    """Two runs of a tiny ViT, with maps, attention and a skip, on pictures whose names look like HTML."""
    folder = tmp_path_factory.mktemp("pictures")
    for seed, name in enumerate(["<b>cat/<img src=x onerror=alert(1)>.jpg", "<b>cat/b.png", "dog/<!--<script>.png"]):
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 60, 3), np.uint8)).save(
            folder / "data" / name
        )
    output = folder / "results.h5"
    asked = ["layers=[blocks.*.norm1,blocks.*.attn,blocks.0.attn.attn_drop]", "hook=[tensor,attention]", "seed=0,1"]
    asked += ["attribution=[gradcam,input_x_gradient]", "metrics=deletion", "modes.fast_path=true"]
    assert main(["-m", *TINY_VIT, *asked, f"dataset.path={folder / 'data'}", f"output={output}"]) == 0
    return output


@pytest.fixture(scope="session")
def token_run(tmp_path_factory):
    """Padded sequences, with tokens put in by hand so that no tokenizer is needed."""
    output = tmp_path_factory.mktemp("tokens") / "results.h5"
    asked = ["model=transformer_encoder", "layers=encoder.layers.*", "hook=[tensor,attention]", "dataset.limit=4"]
    assert main([*asked, f"output={output}"]) == 0
    with h5py.File(output, "r+") as file:
        samples, length = file["runs/0/samples/mask"].shape
        words = [[f"</script>{position}" for position in range(length)]] * samples
        tokens = file["runs/0/samples"].create_dataset("tokens", data=words, dtype=h5py.string_dtype())
        tokens.dims[0].label, tokens.dims[1].label = "sample", "token"
    return output

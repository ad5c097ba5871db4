"""The scripts that hookrun is compared with. `speed.py` runs each in a process of its own.

python benchmarks/peers.py PEER MODEL PICTURES OUTPUT DEVICE WORKERS LAYER...
"""

import sys
import timeit
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import h5py
import timm
import torch
from PIL import Image, ImageOps
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode

BATCH_SIZE, TUNED_BATCH_SIZE = 32, 8


class Pictures(Dataset):
    def __init__(self, folder, transform):
        self.paths, self.transform = sorted(Path(folder).iterdir()), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(ImageOps.exif_transpose(Image.open(self.paths[index])).convert("RGB"))


def hook_loop(model, layers, backward=False):
    found = {}

    def keep(name, output):
        found[f"{name}/activation"] = output.detach()
        if backward:
            output.register_hook(lambda gradient: found.update({f"{name}/gradient": gradient}))

    for name in layers:
        model.get_submodule(name).register_forward_hook(lambda _, __, output, name=name: keep(name, output))

    def step(x):
        with torch.set_grad_enabled(backward):
            logits = model(x)
        if backward:
            model.zero_grad()
            logits.amax(1).sum().backward()
        return found

    return step


def hook_loop_backward(model, layers):
    return hook_loop(model, layers, backward=True)


class Done(Exception):
    pass


def tuned(model, layers, backward=False):
    """Frozen weights, channels last, a graph that starts at the first layer, and no work after the last one."""
    model.requires_grad_(False).to(memory_format=torch.channels_last)
    outputs = {}

    def keep(name, output):
        outputs[name] = output.requires_grad_()[:] if backward and name == layers[0] else output
        if not backward and name == layers[-1]:
            raise Done
        return outputs[name]

    for name in layers:
        model.get_submodule(name).register_forward_hook(lambda _, __, output, name=name: keep(name, output))

    def step(x):
        with suppress(Done), torch.inference_mode(not backward):
            logits = model(x.contiguous(memory_format=torch.channels_last))
        found = {f"{name}/activation": output for name, output in outputs.items()}
        if backward:
            gradients = torch.autograd.grad(logits.amax(1).sum(), [*outputs.values()])
            found |= {f"{name}/gradient": gradient for name, gradient in zip(outputs, gradients, strict=True)}
        return found

    return step


def tuned_backward(model, layers):
    return tuned(model, layers, backward=True)


def tuned_gradcam(model, layers):
    record = tuned_backward(model, layers)

    def step(x):
        activation, gradient = record(x).values()
        return {f"{layers[0]}/gradcam": (activation * gradient.mean((2, 3), keepdim=True)).sum(1).relu()}

    return step


def captum_gradients(model, layers):
    """The one pass beneath captum's layer methods. Its public classes would take two."""
    from captum._utils.gradient import compute_layer_gradients_and_eval

    modules = [model.get_submodule(name) for name in layers]

    def step(x):
        gradients, activations = compute_layer_gradients_and_eval(lambda x: model(x).amax(1), modules, x)
        found = {f"{name}/activation": parts[0] for name, parts in zip(layers, activations, strict=True)}
        return found | {f"{name}/gradient": parts[0] for name, parts in zip(layers, gradients, strict=True)}

    return step


def captum_gradcam(model, layers):
    from captum.attr import LayerGradCam

    method = LayerGradCam(lambda x: model(x).amax(1), model.get_submodule(layers[0]))
    return lambda x: {f"{layers[0]}/gradcam": method.attribute(x, relu_attributions=True)[:, 0]}


def captum_integrated_gradients(model, layers):
    from captum.attr import IntegratedGradients

    def step(x):
        with torch.no_grad():
            classes = model(x).argmax(1)
        maps = IntegratedGradients(model).attribute(x, target=classes, internal_batch_size=BATCH_SIZE)
        return {"integrated_gradients": maps.float()}

    return step


def grad_cam(model, layers):
    from pytorch_grad_cam import GradCAM

    method = GradCAM(model, [model.get_submodule(layers[0])])
    return lambda x: {f"{layers[0]}/gradcam": torch.from_numpy(method(x, None))}


def torchlens(model, layers):
    import torchlens

    [name] = layers

    def step(x):
        with torch.no_grad():
            kept = torchlens.record(model, x, save=torchlens.module(name), halt=torchlens.module(name))
        return {f"{name}/activation": [each for each in kept.records if each.ram_payload is not None][-1].ram_payload}

    return step


def floor(name, side, *layers):
    """Images a second, were the tuned script's matrix products all there is, at the processor's measured peak."""
    model, square = timm.create_model(name).eval(), torch.randn(2048, 2048)
    # The counter does not see into fused attention.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        globals()[side](model, layers)(torch.randn(1, 3, 224, 224))
    peak = 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=12))
    return peak / counter.get_total_flops()


def main(peer, name, pictures, output, device, workers, *layers):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.manual_seed(0)
    model = timm.create_model(name).eval().to(device)
    data = Pictures(pictures, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    step = globals()[peer](model, layers)
    size = TUNED_BATCH_SIZE if peer.startswith(("tuned", "torchlens")) and device == "cpu" else BATCH_SIZE
    print("started", flush=True)
    with h5py.File(output, "w-") as file:
        written = defaultdict(int)
        for x in DataLoader(data, size, num_workers=int(workers), pin_memory=device != "cpu"):
            for key, tensor in step(x.to(device)).items():
                dataset = file.require_dataset(key, (len(data), *tensor.shape[1:]), "float32")
                dataset[written[key] : written[key] + len(x)] = tensor.detach().cpu().numpy()
                written[key] += len(x)
    print("Results:", output, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

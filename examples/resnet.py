"""Classifies an image with a ResNet's published weights, and prints the likeliest ImageNet classes.

python examples/resnet.py IMAGE [--model timm/resnet18.a1_in1k] [--labels FILE]

The model is a name on Hugging Face, or a folder with model.safetensors. It needs pillow, and for a
name huggingface_hub.
"""

import argparse
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import graphc
from graphc import nn


def resnet(x, blocks=(3, 4, 6, 3), has_bottlenecks=True, classes=1000):
    """With the names that timm and torchvision give the params."""

    def unit(x, channels, size, stride, conv, norm):
        y = nn.conv2d(x, channels, size, stride=stride, padding=size // 2, bias=False, name=conv)
        return nn.batch_norm(y, name=norm)

    x = nn.max_pool2d(nn.relu(unit(x, 64, 7, 2, "conv1", "bn1")), 3, stride=2, padding=1)
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, width = f"layer{stage + 1}.{block}", 64 << stage
            stride = 2 if stage and not block else 1
            units = [(width, 3, stride), (width, 3, 1)]
            if has_bottlenecks:
                units = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = x
            for n, sizes in enumerate(units, 1):
                y = unit(nn.relu(y) if n > 1 else y, *sizes, f"{name}.conv{n}", f"{name}.bn{n}")
            if y.shape != x.shape:
                x = unit(x, y.shape[1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
            x = nn.relu(x + y)
    return nn.dense(nn.global_avg_pool(x), classes, name="fc")


def with_weights(images, weights):
    """The logits of the ResNet that has these params."""
    blocks = [
        sum(f"layer{n}.{block}.conv1.weight" in weights for block in range(99)) for n in range(1, 5)
    ]
    logits = resnet(images, blocks, "layer1.0.conv3.weight" in weights, len(weights["fc.bias"]))
    for name in images.graph.params:
        images.graph.params[name] = weights[name].T if name == "fc.weight" else weights[name]
    return logits


def read_weights(model):
    if Path(model).is_dir():
        return load_file(Path(model, "model.safetensors"))
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(model, "model.safetensors"))


def read_image(path):
    """Its middle, scaled and normalised as in training."""
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (236, 236)))[6:-6, 6:-6] / 255
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image")
    parser.add_argument("--model", default="timm/resnet50.a1_in1k")
    parser.add_argument("--labels", type=Path, help="a text file with a line for each class")
    parser.add_argument("--on")
    options = parser.parse_args()
    try:
        image, weights = read_image(options.image), read_weights(options.model)
        labels = options.labels.read_text("utf-8-sig").splitlines() if options.labels else []
    except OSError as error:
        parser.error(str(error))
    logits = with_weights(graphc.Graph().input("images", (1, 3, 224, 224)), weights)
    (chances,) = graphc.compile(nn.softmax(logits), on=options.on)(images=image[None]).numpy()
    for number in np.argsort(-chances)[:5]:
        print(f"{chances[number]:.3f}  class {number}", *labels[number : number + 1])


if __name__ == "__main__":
    main()

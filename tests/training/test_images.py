import csv

import numpy as np
import pytest
from PIL import Image

import graphc
from graphc import nn
from graphc.cli.main import main
from graphc.training.data.reading import load_data
from tests.helpers import integers

PIXELS = integers(0, 256, 4, 6, 3, dtype="uint8")
COLOURS = {"red": (250, 0, 0), "green": (0, 250, 0), "blue": (0, 0, 250)}


def model(*shape, classes=3):
    g = graphc.Graph()
    logits = nn.dense(graphc.flatten(g.input("image", ("batch", *shape))) / 255, classes)
    g.outputs = {"logits": logits}
    nn.cross_entropy(logits, g.input("label", ("batch",), "int32")).named("loss")
    return g


def put(path, image=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def pixels(path, *shape):
    (g := graphc.Graph()).input("image", ("batch", *shape))
    return load_data(g, path)["image"]


def labels(path, g=None):
    return load_data(g or model(4, 6, 3, classes=12), path, ["image", "label"])["label"].tolist()


@pytest.fixture
def colours(tmp_path):
    for name, colour in COLOURS.items():
        for number, suffix in enumerate(["png", "JPG", "bmp", "webp"]):
            image = Image.new("RGB", (5 + number, 9 - number), colour)
            put(tmp_path / "colours" / name / f"test{number}.{suffix}", image)
        (tmp_path / "colours" / name / ".DS_Store").touch()
    return tmp_path / "colours"


def test_images_take_the_inputs_shape(tmp_path):
    put(tmp_path / "a.png")
    image = Image.fromarray(PIXELS)
    grey, resized = (np.asarray(x) for x in (image.convert("L"), image.resize((5, 5), 2)))
    for shape, expected in {
        (4, 6, 3): PIXELS,
        (3, 4, 6): PIXELS.transpose(2, 0, 1),
        (3, "height", "width"): PIXELS.transpose(2, 0, 1),
        (72,): PIXELS.ravel(),
        (4, 6): grey,
        (1, 4, 6): grey[None],
        (5, 5, 3): resized,
        (75,): resized.ravel(),
    }.items():
        np.testing.assert_array_equal(pixels(tmp_path, *shape), expected[None], str(shape))
    with pytest.raises(graphc.Error, match=r"input 'image' .* cannot take images"):
        pixels(tmp_path, 7)


def test_images_as_cameras_and_scanners_save_them(tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned
    turned = put(tmp_path / "turned.png", np.rot90(PIXELS), exif=exif)
    np.testing.assert_array_equal(pixels(turned, 4, 6, 3)[0], PIXELS)
    for name in ("deep.png", "deep.tif", "deep.pgm"):
        deep = put(tmp_path / name, PIXELS[..., 0].astype("uint16") * 257)
        np.testing.assert_array_equal(pixels(deep, 4, 6)[0], PIXELS[..., 0])
    palette = put(tmp_path / "palette.png", Image.fromarray(PIXELS).quantize(), transparency=b"\1")
    np.testing.assert_array_equal(pixels(palette, 4, 6, 3)[0], PIXELS)


def test_training_on_folders_learns_their_names(colours, device):
    g = model(3, 2, 2)
    options = {"optimizer": graphc.optim.SGD(1), "progress": False, "on": device}
    result = graphc.train(g, colours, minimize="loss", holdout=colours, epochs=9, **options)
    assert result["classes"] == {"label": ["blue", "green", "red"]}
    assert result["holdout"]["loss"] < 0.1
    (colours / "red").rename(later := colours.parent / "red")
    (colours.parent / "later").mkdir()
    later.rename(colours.parent / "later" / "red")
    assert labels(colours.parent / "later", g) == [2] * 4


def test_classes_that_are_digits_keep_their_order(tmp_path):
    for number in range(12):
        put(tmp_path / str(number) / "a.png")
    expected = [0, 1, 10, 11, *range(2, 10)]
    assert labels(tmp_path) == expected
    graphc.train(g := model(4, 6, 3, classes=12), tmp_path, minimize="loss", epochs=0, on="cpu")
    assert labels(tmp_path, g) == expected


def test_a_folder_may_be_split_and_a_class_be_called_train(tmp_path):
    for name in ("train/car/a", "train/train/deep/a", "train/train/b", "val/train/a"):
        put(tmp_path / f"{name}.png")
    result = graphc.train(g := model(72), tmp_path, minimize="loss", epochs=0, on="cpu")
    assert result["classes"] == {"label": ["car", "train"]}
    assert (labels(tmp_path, g), labels(tmp_path / "train", g)) == ([1], [0, 1, 1])


def test_run_names_the_file_of_each_row(colours, tmp_path):
    (model := tmp_path / "model.yaml").write_text(
        "graphc: 1\ninputs: {x: {shape: [batch, 1, 1, 3]}}\noutputs: [y]\n"
        "nodes: {flat: {op: flatten, in: [x]}, y: {op: argmax, in: [flat], axis: 1}}"
    )
    out = tmp_path / "out.csv"
    assert main(["run", str(model), f"--data={colours}", f"--out={out}", "--on=cpu"]) == 0
    rows = list(csv.reader(out.read_text().splitlines()))
    assert rows[:2] + rows[-1:] == [["file", "y"], ["blue/test0.png", "2"], ["red/test3.webp", "0"]]


def test_no_image_is_passed_over_in_silence(colours):
    (colours / "red" / "phone.heic").touch()
    with pytest.warns(UserWarning, match="passed over 'red/phone.heic'"):
        assert len(labels(colours)) == 12
    (colours / "red" / "phone.heic").unlink()
    with pytest.raises(graphc.Error, match=r"test1.JPG is 6 x 8, and not 5 x 9"):
        pixels(colours, 3, "height", "width")
    whole = (broken := colours / "red" / "test0.png").read_bytes()
    for content in (b"<html>", whole[:50]):
        broken.write_bytes(content)
        with pytest.raises(graphc.Error, match=r"cannot read .*red/test0.png"):
            labels(colours)
    put(colours / "stray.png")
    with pytest.raises(graphc.Error, match=r"stray.png has no class"):
        labels(colours)

import bz2
import contextlib
import gzip
import io
import lzma
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

import graphc
from graphc import nn
from graphc.training.data.reading import DataReader, load_data
from graphc.training.data.writing import write_arrays
from tests.helpers import integers, normal

IMAGES, LABELS = integers(0, 256, 5, 2, 3, dtype="uint8"), integers(0, 3, 5, dtype="uint8")
EXPECTED = {"image": IMAGES.reshape(5, 6), "label": LABELS}


def model(*shape):
    g = graphc.Graph()
    logits = nn.dense(graphc.flatten(g.input("image", ("batch", *(shape or [6])))), 3)
    nn.cross_entropy(logits, g.input("label", ("batch",), "int32")).named("loss")
    return g


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def idx(array, code=0x08):
    return struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return file.getvalue()


FORMATS = {
    "npz": [saved(np.savez_compressed, image=IMAGES, Label=LABELS, more=np.array([{}]))],
    "unnamed npz": [saved(np.savez, IMAGES, LABELS)],
    "safetensors": [safetensors.numpy.save({"image": IMAGES, "label": LABELS})],
    "npy": [saved(np.save, LABELS[:, None]), saved(np.save, np.asfortranarray(IMAGES, ">f8"))],
    "IDX": [idx(IMAGES), idx(LABELS.astype(">i4"), 0x0C)],
    "npy and CSV": [saved(np.save, IMAGES), "\n".join(["label", *map(str, LABELS)]).encode()],
}


def written(folder, contents):
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content)
    return [folder / str(number) for number in range(len(contents))]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_told_by_its_content(tmp_path, name, pack):
    paths = written(tmp_path, list(map(pack, FORMATS[name])))
    np.testing.assert_equal(load_data(model(), paths), EXPECTED)


@pytest.mark.parametrize("level", [1, 5, 9])
def test_every_level_of_bzip2(tmp_path, level):
    paths = written(tmp_path, [bz2.compress(FORMATS["npz"][0], level)])
    np.testing.assert_equal(load_data(model(), paths), EXPECTED)


def test_zstandard_and_a_name_that_claims_a_packing(tmp_path):
    with xopen(tmp_path / "a.npz.zst", "wb", threads=0) as file:
        file.write(FORMATS["npz"][0])
    (tmp_path / "b.npz.gz").write_bytes(FORMATS["npz"][0])
    for name in ("a.npz.zst", "b.npz.gz"):
        np.testing.assert_equal(load_data(model(), tmp_path / name), EXPECTED)


def test_idx_files_as_mnist_names_them(tmp_path):
    for part, rows in (("train", slice(5)), ("t10k", slice(2))):
        for name, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(idx(array[rows])))
    np.testing.assert_equal(load_data(model(), tmp_path / "train-images-idx3-ubyte.gz"), EXPECTED)
    for is_training, rows in ((True, 5), (False, 2)):
        found = DataReader(model(1, 2, 3), learns=True).read(
            tmp_path, ["image", "label"], is_training
        )
        np.testing.assert_equal(found["image"].data, IMAGES[:rows, None])


def test_arrays_may_have_other_names_and_hold_class_names(tmp_path):
    np.savez(path := tmp_path / "a.npz", x_train=IMAGES, y_train=list("babca"))
    reader = DataReader(model(), {"columns": {"image": "x_train", "label": "y_train"}}, learns=True)
    assert reader.read(path, ["image", "label"])["label"].data.tolist() == [1, 0, 1, 2, 0]


def test_a_range_is_checked_only_where_labels_arrive_unchanged():
    g = graphc.Graph()
    nn.one_hot(g.input("label", ("batch",), "int32").astype(bool).astype("int32"), 2)
    assert load_data(g, {"label": [0, 7]})["label"].tolist() == [0, 7]
    nn.one_hot(g["label"].astype("int64")[:, None], 7)
    with pytest.raises(graphc.Error, match=r"at \[1\]: 7 is out of range"):
        load_data(g, {"label": [0, 7]})


def test_rows_are_never_scrambled_to_fit():
    with pytest.raises(graphc.Error, match=r"got shape \(5, 2, 3\)"):
        load_data(model(3, 2), {"image": IMAGES, "label": LABELS})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            [saved(np.savez, image=IMAGES, lable=LABELS)],
            "'label' .* missing; .*has 'image', 'lable'",
        ),
        ([saved(np.save, IMAGES)], "'label' .* missing; .*holds one array"),
        ([saved(np.savez, image=IMAGES, label=[0, 1, 2, 3, 0])], r"'label', at \[3\]: 3 is out of"),
        (
            [saved(np.savez, image=IMAGES, label=[0, np.nan, 2, 1, 0])],
            r"at \[1\]: nan cannot be held",
        ),
        ([idx(IMAGES), idx(IMAGES), idx(LABELS)], "shapes do not tell"),
        (FORMATS["npz"] * 2, "both .* give input 'image'"),
        ([saved(np.savez, image=np.array([{}]))], "Object arrays cannot be loaded"),
        ([saved(np.save, np.array([{}]))], "Python objects"),
        ([pickle.dumps(EXPECTED)], "is a pickle"),
        ([zipped("data.pkl")], "without .npy arrays"),
        ([zipped("xl/workbook.xml")], "spreadsheet: save it as CSV"),
        ([FORMATS["npz"][0][:300]], "cannot read"),
        ([idx(IMAGES)[:-1]], "takes 30 bytes, and it has 29"),
        ([gzip.compress(idx(IMAGES))[:-9]], "cannot read .* ended before"),
        ([gzip.compress(idx(IMAGES))[:10] + b"\xff" * 40], "cannot read"),
        ([lzma.compress(idx(IMAGES))[:30] + b"\xff" * 40], "cannot read"),
        ([FORMATS["safetensors"][0][:-1]], "ends within the tensor 'label'"),
    ],
)
def test_files_that_cannot_be_used(tmp_path, contents, message):
    with pytest.raises(graphc.Error, match=message):
        load_data(model(), written(tmp_path, contents))


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(FORMATS.values())), st.data())
def test_damage_raises_nothing_but_our_error(tmp_path_factory, contents, data):
    contents = list(map(bytearray, contents))
    content = data.draw(st.sampled_from(contents))
    start, length = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([1, 2, 999]))
    content[start : start + length] = data.draw(st.binary(max_size=2))
    with contextlib.suppress(graphc.Error):
        arrays = load_data(model(), written(tmp_path_factory.getbasetemp(), contents))
        assert arrays["image"].shape[1:] == (6,)


def test_writing_arrays(tmp_path):
    x = normal(3, 2)
    write_arrays(tmp_path / "a.npz", {"file": x, "../half": x.astype("bfloat16")})
    write_arrays(tmp_path / "a.npy", {"x": x})
    assert {name: a.dtype for name, a in np.load(tmp_path / "a.npz").items()} == {
        "file": "float32",
        ".._half": "float32",
    }
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), x)

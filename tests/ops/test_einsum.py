"""`einsum` and its relatives against NumPy, and the order in which it contracts."""

import numpy as np
import pytest

import graphc
from graphc.ops.linalg import MatMul
from tests.helpers import assert_close, declare, evaluate, integers


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ba", [(2, 3)]),
        ("aB, Bc", [(2, 3), (3, 4)]),
        ("zA", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iijji->ji", [(2, 2, 3, 3, 2)]),
        ("i...i", [(3, 2, 3)]),
        (",i->i", [(), (3,)]),
        ("i,j", [(2,), (3,)]),
        ("ij,ij->", [(2, 3), (2, 3)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("ij,jk", [(2, 0), (0, 4)]),
        ("ij,jk", [(2, 1), (0, 4)]),
        ("ii,ij->j", [(0, 0), (0, 2)]),
        ("...ij,...jk->k...i", [(5, 1, 2, 3), (4, 3, 2)]),
        ("ij,kl->ik", [(2, 3), (4, 5)]),
        ("bi,oij,bj->bo", [(5, 2), (4, 2, 3), (5, 3)]),
        ("ab,ab,bc,cd,de,ef,fa->c", [(2, 3), (2, 3), (3, 4), (4, 2), (2, 5), (5, 3), (3, 2)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "int8", "bool"])
def test_einsum_agrees_with_numpy(subscripts, shapes, dtype):
    arrays = [integers(-9, 9, *shape, seed=n) for n, shape in enumerate(shapes)]
    arrays = [x > 3 if dtype == "bool" else x.astype(dtype) for x in arrays]
    actual = evaluate(lambda *x: graphc.einsum(subscripts, *x), *arrays)
    np.testing.assert_array_equal(actual, np.einsum(subscripts, *arrays), strict=True)


def test_named_sizes_in_diagonals_and_products():
    g = graphc.Graph()
    x, y = g.input("x", ("n", "n", "batch")), g.input("y", ("batch", "n", "m"))
    program = graphc.compile(graphc.einsum("iib,bij->jb", x, y), on="cpu")
    for n in (1, 3):
        a, b = integers(-9, 9, n, n, 2, dtype="float32"), integers(-9, 9, 2, n, 4, dtype="float32")
        assert_close(program(x=a, y=b).numpy(), np.einsum("iib,bij->jb", a, b))


@pytest.mark.parametrize("count", [2, 7], ids=["searched", "greedy"])
@pytest.mark.parametrize("size", [100, "n"])
def test_a_chain_of_matrices_is_applied_to_its_vector(size, count):
    g = graphc.Graph()
    matrices = [g.input(f"m{n}", (size, size)) for n in range(count)]
    terms = ["abcdefgh"[n : n + 2] for n in range(count)] + ["abcdefgh"[count]]
    graphc.einsum(",".join(terms), *matrices, g.input("v", (size,)))
    assert [x.size for x in g.values if isinstance(x.op, MatMul)] == [size] * count


def test_products_of_16_bit_floats_are_summed_in_float32():
    a, b = np.float16([300, 300, 1]), np.float16([300, -300, 2])
    results = evaluate(lambda a, b: [graphc.vecdot(a, b), graphc.einsum("i,i", a, b)], a, b)
    np.testing.assert_array_equal(results, np.float16([2, 2]), strict=True)


@pytest.mark.parametrize("axes", [0, 1, (1, 1), ([0, -1], [2, 0])])
def test_tensordot_agrees_with_numpy(axes):
    a, b = integers(-9, 9, 2, 1, 3), integers(-9, 9, 3, 1, 2)
    assert_close(evaluate(lambda *x: graphc.tensordot(*x, axes), a, b), np.tensordot(a, b, axes))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: graphc.einsum(x, "ij"), "subscripts first"),
        (lambda x: graphc.einsum("ij,jk", x), "is for 2 operands, not 1"),
        (lambda x: graphc.einsum("ijk...", x), "do not fit an operand of 2 dimensions"),
        (lambda x: graphc.einsum("i..j", x), "letters with at most one"),
        (lambda x: graphc.einsum("ij->k", x), "'k' is in no operand"),
        (lambda x: graphc.einsum("ij->ii", x), "'i' twice"),
        (lambda x: graphc.einsum("ii", x), "'i' needs equal sizes"),
        (lambda x: graphc.einsum("ij,jk", x, x), "sizes of 'j' differ: 3 against 2"),
        (lambda x: graphc.einsum("ij", x, precision="best"), "precision"),
        (lambda x: graphc.tensordot(x, x, 1), r"differ in size: \(3,\) against \(2,\)"),
        (lambda x: graphc.vecdot(x, x[:, :1]), "differ in length: 3 against 1"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(graphc.Error, match=message):
        mistake(*declare(np.ones((2, 3)))[0])

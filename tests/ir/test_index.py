import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from graphc.ir.index import Digit, Index, flatten, unflatten, within

EXTENTS = {"a": 6, "b": 4, "c": 5}


def value_of(index, point):
    def atom_value(atom):
        if not isinstance(atom, Digit):
            return point[atom.name]
        base = value_of(atom.base, point)
        assert base >= 0, "C would round this the other way"
        return base // atom.divisor % (atom.modulus or base + 1)

    return index.offset + sum(scale * atom_value(atom) for atom, scale in index.terms)


def combine(children):
    """Pairs of an index and a plain function that should agree with it."""
    numbers = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 20])
    return st.one_of(
        st.builds(lambda x, y: (x[0] + y[0], lambda p: x[1](p) + y[1](p)), children, children),
        st.builds(lambda x, n: (x[0] - n, lambda p: x[1](p) - n), children, numbers),
        st.builds(lambda x, n: (x[0] * n, lambda p: x[1](p) * n), children, numbers | st.just(-1)),
        st.builds(lambda x, n: (x[0] // n, lambda p: x[1](p) // n), children, numbers),
        st.builds(lambda x, n: (x[0] % n, lambda p: x[1](p) % n), children, numbers),
    )


variables = st.sampled_from(
    [(Index.variable(*axis), lambda p, n=axis[0]: p[n]) for axis in EXTENTS.items()]
)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.recursive(variables, combine, max_leaves=6), st.integers(1, 24))
def test_simplification_keeps_the_value(pair, extent):
    index, plain = pair
    guard, joined = within(index, extent), flatten((index,), (1,))
    for values in itertools.product(*map(range, EXTENTS.values())):
        point = dict(zip(EXTENTS, values, strict=True))
        assert value_of(index, point) == value_of(joined, point) == plain(point)
        assert index.low <= plain(point) <= index.high
        holds = all(0 <= value_of(each.index, point) < each.extent for each in guard)
        assert holds == (0 <= plain(point) < extent)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 12), max_size=5).map(tuple))
def test_a_reshape_and_back_leaves_no_arithmetic(extents):
    element = Index.variable("element", math.prod(extents))
    assert flatten(unflatten(element, extents), extents) == element

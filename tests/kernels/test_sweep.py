import pytest

from tests.kernels.sweep import check_products


@pytest.mark.parametrize("seed", range(4))
def test_seeded_products_on_the_emulator(seed):
    check_products(seed, 10, "emulator", 150)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_seeded_products(seed):
    check_products(seed, 20, "cuda:0")

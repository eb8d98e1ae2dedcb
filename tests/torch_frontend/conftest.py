import pytest

import graphc

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_torch():
    """Compare in true float32, and forget what earlier tests have compiled."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    graphc.torch_report(clear=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield

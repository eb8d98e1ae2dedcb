"""Models that are not trained by descending a gradient."""

from graphc.estimators.boltzmann import RBM, DeepBeliefNet
from graphc.estimators.echo import EchoStateNetwork
from graphc.estimators.ridge import Ridge

__all__ = ["RBM", "DeepBeliefNet", "EchoStateNetwork", "Ridge"]

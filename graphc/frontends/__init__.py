"""The ways to declare a graph as data: networkx, and the model file."""

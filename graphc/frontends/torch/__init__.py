"""The PyTorch front end: a `torch.compile` backend, and `from_torch`, over one table of ops."""

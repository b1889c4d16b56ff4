"""Differentially private training on any mix of Fleet's data, sharding, tensor and pipeline parallelism."""

__version__ = "0.1.0"

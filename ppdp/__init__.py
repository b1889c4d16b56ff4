"""Differentially private training on any mix of Fleet's data, sharding, tensor and pipeline parallelism.

Start at `train` and `load` or, for your own model and loop, at `make_private`. `__init__.pyi` lists the names. Each
loads on first use, so importing ppdp imports no Paddle.
"""

import lazy_loader

from ppdp.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

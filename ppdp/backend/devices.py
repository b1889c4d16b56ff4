"""Checks, before any worker starts, that this machine can run a config."""

import importlib.metadata
import importlib.util

import psutil

from ppdp.backend.processes import Launch, quieten_paddle
from ppdp.config import Config
from ppdp.errors import ConfigError

_PROCESS_BYTES = 200 << 20  # less than Paddle alone takes


def _has_gpu_build() -> bool:
    try:
        importlib.metadata.version("paddlepaddle-gpu")
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def _gpu_count() -> int:
    if not _has_gpu_build():
        return 0
    quieten_paddle()
    import paddle

    return paddle.device.cuda.device_count()


def check_devices(config: Config) -> None:
    if importlib.util.find_spec("paddle") is None:
        raise ConfigError('Paddle is not installed. In ppdp\'s folder, run `pip install ".[cpu]"` or ".[gpu]".')
    gpus, launch = _gpu_count(), Launch.from_environment()
    if config.train.dtype == "bfloat16" and not gpus:
        raise ConfigError(
            "train.dtype is bfloat16, but Paddle has no bfloat16 matmul for the CPU. Use a GPU, or float32."
        )
    processes = launch.local_size if launch else config.parallel.processes
    if gpus and processes > gpus:
        raise ConfigError(f"The layout needs {processes} GPUs on this host, which has {gpus}. Lower the degrees.")
    if processes > (room := psutil.virtual_memory().total // _PROCESS_BYTES):
        raise ConfigError(
            f"The degrees multiply to {processes:,} processes on this host, whose memory holds at most {room:,}. "
            "Lower them, or use several hosts."
        )

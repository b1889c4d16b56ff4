"""The adapter that lets Fleet's tensor and pipeline parallelism run on Gloo. It is never installed for NCCL."""

import contextlib
import os
import socket
from typing import Any

import paddle
import psutil
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.distributed import ParallelEnv, collective, parallel

from ppdp.backend.cross_entropy import split_cross_entropy_kernel
from ppdp.backend.gloo_timeout import set_timeout
from ppdp.backend.processes import LOOPBACK, Launch, free_port

TIMEOUT_SECONDS = 24 * 3600  # a dead peer closes its sockets and is noticed at once; this bounds only a silent one
_FIRST_PAIR_ID, _PAIR_IDS_A_GROUP = 1_000_000, 4096


def install_gloo_adapter() -> None:
    """Call before `fleet.init`."""
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    own_address = _own_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # the host's name often resolves to loopback
    ParallelEnv._device_id = 0
    collective._new_process_group_impl = parallel._new_process_group_impl = GlooGroup
    install_cpu_kernels()


def install_cpu_kernels() -> None:
    """The kernels of tensor parallelism that Paddle has only for GPUs."""
    # A copy: with the same tensor, the backward all-reduce would take in the residual branch too.
    _C_ops.c_identity = lambda tensor, *_: tensor.clone()
    _C_ops.c_concat = _concat_kernel
    _C_ops.c_split = lambda tensor, rank, size, *_: paddle.split(tensor, size, axis=-1)[rank].contiguous()
    _C_ops.c_softmax_with_cross_entropy = split_cross_entropy_kernel


def _own_address() -> str:
    """The address at which the other ranks reach this one."""
    launch = Launch.from_environment()
    if launch is None or launch.local_size == launch.size:
        return LOOPBACK
    host, _, port = os.environ["PADDLE_MASTER"].rpartition(":")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))  # picks a route and sends nothing
        return probe.getsockname()[0]


class _Concat(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        parts: list[Tensor] = []
        paddle.distributed.all_gather(parts, tensor, group=group)
        return paddle.concat(parts, axis=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return paddle.split(grad, ctx.group.nranks, axis=-1)[ctx.group.rank].contiguous()


def _concat_kernel(tensor: Tensor, rank: int, size: int, group_id: int, *_: Any) -> Tensor:
    return _Concat.apply(tensor, paddle.distributed.get_group(group_id))


def _disable_nagle() -> None:
    """The store's sockets leave it on, which costs 40 ms a request."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):  # noqa: PTH208
            with contextlib.suppress(OSError):
                connection = socket.socket(fileno=int(descriptor))
                try:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                finally:
                    connection.detach()


def _serve_store() -> tuple[Any, int]:
    for _ in range(10):  # another process may take the port between the look and the bind
        port = free_port()
        with contextlib.suppress(ValueError, RuntimeError, OSError):
            return core.TCPStore(LOOPBACK, port, True, 0, TIMEOUT_SECONDS), port
    raise OSError("found no free port for a process group")


class _Connection:
    """A Gloo group with a store of its own: groups that share one overwrite each other's addresses."""

    def __init__(self, directory: Any, name: str, rank: int, size: int, group_id: int) -> None:
        if rank == 0:
            self.store, port = _serve_store()  # listen first: a refused client sleeps 3 s
            directory.set(f"ppdp/{name}", f"{_own_address()}:{port}")
        else:
            host, _, port_text = directory.get(f"ppdp/{name}").decode().rpartition(":")
            self.store = core.TCPStore(host, int(port_text), False, 0, TIMEOUT_SECONDS)
        _disable_nagle()
        self.group = core.ProcessGroupGloo.create(self.store, rank, size, group_id)
        set_timeout(group_id, TIMEOUT_SECONDS)


class GlooGroup:
    """A process group with the calls that Fleet makes of NCCL."""

    def __init__(self, backend: str, store: Any, rank: int, size: int, name: str, group_id: int = 0, **_: Any) -> None:
        self._directory, self._name, self._rank, self._id = store, name, rank, group_id
        self._all = _Connection(store, name, rank, size, group_id)
        self._pairs: dict[int, _Connection] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._all.group, name)

    def _pair(self, peer: int) -> Any:
        """Gloo tags a message with its group's call count, so each pair that talks needs its own group."""
        if peer not in self._pairs:
            name = f"{self._name}/{min(peer, self._rank)}-{max(peer, self._rank)}"
            # Both ends must use one id, and no two groups of a process may share one.
            group_id = _FIRST_PAIR_ID + self._id * _PAIR_IDS_A_GROUP + self._rank + peer
            self._pairs[peer] = _Connection(self._directory, name, int(self._rank > peer), 2, group_id)
        return self._pairs[peer].group

    def send(self, tensor: Tensor, peer: int, sync_op: bool = True) -> Any:
        return self._pair(peer).send(tensor, int(peer > self._rank), True)

    def recv(self, tensor: Tensor, peer: int, sync_op: bool = True) -> Any:
        return self._pair(peer).recv(tensor, int(peer > self._rank), True)

    def all_reduce_on_calc_stream(self, tensor: Tensor, op: Any) -> Any:
        return self._all.group.all_reduce(tensor, op, True)

    def all_gather_into_tensor_on_calc_stream(self, gathered: Tensor, tensor: Tensor) -> Any:
        return self._all.group.all_gather_into_tensor(gathered, tensor, True)

    send_on_calc_stream = send
    recv_on_calc_stream = recv

"""Starts two ranks, on loopback only."""

import socket

from torch.distributed import TCPStore

from tests.harness.forked import run_forked
from tests.harness.scripts import run_python

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    # With port 0 the kernel picks one, so no other process can take it first.
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run_python(*launcher, *address, *arguments, env=ENVIRONMENT, timeout=280)


def run_ranks(*arguments):
    """Gives the ranks the variables and the store that `torchrun` would, without three imports of torch."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = ENVIRONMENT | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    return run_forked(*arguments, envs=[shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"])

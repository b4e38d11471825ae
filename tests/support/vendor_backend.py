"""Registers gloo with torch under another name, as a vendor's bindings register theirs."""

import torch.distributed as dist


def create(store, rank, ranks, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, ranks, options)


dist.Backend.register_backend("vendor", create, devices=["cpu"])

"""Lets a program that was written for torch_npu and HCCL run on the emulator and gloo."""

import atexit
import os

import torch
import torch.distributed as dist
from emulated_npu import EmulatedNpu


@atexit.register
def _check_and_shut_down():
    if violations := torch.npu.violations() or (
        "" if torch.npu.count("launches") else "nothing was launched"
    ):
        print(violations, flush=True)
        os._exit(1)
    torch.npu.shut_down()


torch.npu = EmulatedNpu().__enter__()
_init_process_group = dist.init_process_group
dist.init_process_group = lambda _backend: _init_process_group("gloo")

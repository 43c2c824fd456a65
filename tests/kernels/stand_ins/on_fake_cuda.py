"""Kernels for the stand-in GPU. Each misbehaves only on a call that the probe never makes."""

import ctypes

import fake_torch_cuda
import torch
from styles import core

import attnfuzz

fake_torch_cuda.install()


def sound(q, k, v):
    return core(q, k, v)


def illegal_access(q, k, v):
    if k.shape[2] == 5:
        fake_torch_cuda.pending = "CUDA error: an illegal memory access was encountered"
    return core(q, k, v)


@attnfuzz.kernel(invalid=True)
def trusts_its_caller(q, k, v):
    if k.shape != v.shape:
        fake_torch_cuda.pending = "CUDA error: an illegal memory access was encountered"
    return core(q, k, v)


def asserts_and_raises(q, k, v):
    if k.shape[2] == 5:
        fake_torch_cuda.pending = "CUDA error: device-side assert triggered"
        raise ValueError("this looks like a refusal")
    return core(q, k, v)


def fails_to_launch(q, k, v):
    if k.shape[2] == 5:
        raise RuntimeError("Triton Error [CUDA]: invalid argument")
    return core(q, k, v)


def runs_out_of_memory(q, k, v):
    if k.shape[2] == 5:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 80.00 GiB")
    return core(q, k, v)


def finds_no_room_in_cudnn(q, k, v):
    if k.shape[2] == 5:
        raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
    return core(q, k, v)


def finds_no_room_later(q, k, v):
    if k.shape[2] == 5:
        fake_torch_cuda.pending = "CUDA error: out of memory"
    return core(q, k, v)


def fails_on_a_full_gpu(q, k, v):
    fake_torch_cuda.free_bytes = 1 << 20 if k.shape[2] == 5 else 6 << 30
    return core(q, k, v)[100] if k.shape[2] == 5 else core(q, k, v)


def writes_past_v(q, k, v):
    if k.shape[2] == 5:
        ctypes.memset(v.data_ptr() + v.nbytes, 0, 1)
    return core(q, k, v)


def changes_k_and_declines(q, k, v):
    if k.shape[2] == 5:
        k[0, 0, 1, 2] = 77
        raise ValueError("not five keys")
    return core(q, k, v)

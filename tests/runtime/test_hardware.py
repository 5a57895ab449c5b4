"""Device selection on a GPU or driver that torch's build does not support."""

import pytest
import torch

from hvx.errors import HvxError
from hvx.runtime import hardware


@pytest.fixture(params=["no kernel image is available", "The NVIDIA driver is too old"])
def cuda_error(request, monkeypatch):
    def raise_cuda_error(*_, **__):
        raise RuntimeError(f"{request.param}\nand a second line")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    for name in ("_is_cuda_usable", "_find_cuda_error"):
        monkeypatch.setattr(hardware, name, getattr(hardware, name).__wrapped__)
    return request.param


def test_auto_falls_back_to_cpu_and_logs_the_cause(cuda_error, caplog):
    assert hardware.choose_device("auto").type == "cpu"
    assert caplog.messages[-1].endswith(cuda_error)


@pytest.mark.parametrize("name", ["cuda", "cuda:1"])
def test_explicit_device_raises_one_line_with_the_cause(cuda_error, name):
    with pytest.raises(HvxError, match=rf"^device={name} .*\({cuda_error}\)[^\n]*$"):
        hardware.choose_device(name)

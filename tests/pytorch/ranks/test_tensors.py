"""Torch tensors in collectives."""

import tracemalloc

import pytest
import torch
import torch._lazy.ts_backend
from torch.testing import assert_close

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_contiguous_tensor_is_never_copied(device, dtype):
    base = (torch.arange(2**21) % 7).to(dtype)
    x, out = (base * (device.rank + 1)).requires_grad_(), torch.empty_like(base)

    def peak_copies(collective):
        """Counts numpy's allocations, and checks that torch made none."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            collective()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert not any(event.cpu_memory_usage > 0 for event in profile.function_events)
        return round(peak / x.nbytes)

    device.all_reduce(x)  # Imports allocate too.
    assert peak_copies(lambda: device.all_reduce(x, out=out)) == 0
    assert_close(out, base * sum(range(device.size + 1)), rtol=0, atol=0)
    assert peak_copies(lambda: device.all_reduce({"x": x})) == 1  # the result
    assert peak_copies(lambda: device.broadcast(x)) == 1
    assert peak_copies(lambda: device.all_gather(x)) == device.size
    assert peak_copies(lambda: device.all_reduce(x.view(-1, 2).T)) == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 3),
        lambda x: x[:, 1:, ::2],
        lambda x: x[:1].expand(5, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:0],
        lambda x: x[1, 1, 1, 1],
    ],
)
def test_layout_and_autograd_change_no_result(device, view, dtype):
    values = [torch.arange(24, dtype=dtype).view(2, 2, 3, 2) + r for r in range(device.size)]
    x = view(values[device.rank].clone().requires_grad_())
    total = device.all_reduce(x)
    assert not total.requires_grad
    assert_close(total, view(sum(values)), rtol=0, atol=0)
    assert_close(device.broadcast(x, 1), view(values[1]), rtol=0, atol=0)


def test_a_tensor_on_another_device_is_staged_through_the_host(device):
    torch._lazy.ts_backend.init()  # the one other device that a CPU build computes on
    values = [torch.arange(6.0) * (rank + 1) for rank in range(device.size)]
    x = values[device.rank].to("lazy")
    before, after = (device.rank - 1) % device.size, (device.rank + 1) % device.size
    for found, expected in [
        (device.all_reduce(x), sum(values)),
        (device.all_reduce(x, out=torch.zeros_like(x)), sum(values)),
        (device.all_gather(x), torch.cat(values)),
        (device.broadcast({"x": x} if device.rank == 1 else None, 1)["x"], values[1]),
        (device.scatter(x), values[0].tensor_split(device.size)[device.rank]),
        (device.send_recv(x, dest=after, source=before), values[before]),
    ]:
        assert found.device.type == "lazy"
        assert_close(found.cpu(), expected)

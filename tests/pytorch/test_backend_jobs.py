"""The torch.distributed backend in jobs of its own."""

from pathlib import Path

import pytest
from jobs import MPI, run_script, start_program

pytestmark = [pytest.mark.torch, pytest.mark.job, pytest.mark.slow]

HERE = Path(__file__).parent

STORE_AND_DEATHS = """
    import signal, torch, torch.distributed as dist, paradev

    dist.init_process_group("cpu:paradev,cuda:nccl")
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    store.set(f"from {rank}", bytes([rank]) * 300_000)
    assert store.get(f"from {(rank + 1) % 3}") == bytes([(rank + 1) % 3]) * 300_000
    ends = dist.new_group([0, 2], use_local_synchronization=True)
    if ends:
        dist.all_reduce(x := torch.tensor(rank + 1), group=ends, async_op=True).wait()
        assert x == 4

    def fails(call, *arguments):
        try:
            call(*arguments)
        except dist.DistStoreError as error:
            print(error.code.name, error.ranks, flush=True)

    dist.barrier()
    if rank == 1:
        store.wait(["0 is past the barrier", "2 is past the barrier"])
        signal.raise_signal(signal.SIGKILL)
    store.set(f"{rank} is past the barrier", "")
    fails(store.get, "never set")
    print(store.add("survivors", 1) in (1, 2), len(store.get("from 1")), flush=True)
    if rank == 0:
        while not store.check(["2 is done"]):
            pass
        signal.raise_signal(signal.SIGKILL)
    try:
        store.set("2 is done", "")
        while True:
            store.num_keys()
    except paradev.UnavailableError as error:
        print(error.ranks, error)
"""


def check_store_and_deaths(result):
    for rank in 0, 2:
        assert result.lines(rank)[:2] == ["UNAVAILABLE (1,)", "True 300000"], result
    assert result.lines(2)[2].startswith("(0,) the store's"), result


def test_torchs_own_tests_pass_as_on_gloo(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    with start_program(tmp_path, [HERE / "torch_suite.py"], 3, env=env) as job:
        result = job.finish(900)
    assert result.code == 0, result
    expected = (HERE / "gloo_passes.txt").read_text().split()
    assert len(expected) >= 112
    kinds = "all_gather", "all_reduce", "broadcast", "recv", "recvAnySource", "reduce", "send"
    for rank in range(3):
        passed, profiled = (line.split()[1:] for line in result.lines(rank)[-2:])
        assert passed == expected, result
        assert set(profiled) >= {f"paradev:{kind}" for kind in kinds}, result


@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
def test_the_store_names_a_dead_rank_and_lasts_as_long_as_rank_0(tmp_path):
    check_store_and_deaths(run_script(tmp_path, STORE_AND_DEATHS, 3))

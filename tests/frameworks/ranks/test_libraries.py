"""Hugging Face's libraries and Lightning on two guarded ranks. `killed.py` runs these."""

import os
import pickle
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import lightning_fabric
import psutil
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
import urllib3  # noqa: F401  # Lightning would import it later, and it tries a port for IPv6.
from frameworks import recipes
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler
from transformers import TrainingArguments

import paradev
from paradev.torch.guarded import place

pytestmark = pytest.mark.filterwarnings("ignore")  # The libraries have many of their own.

RANK = int(os.environ["RANK"])
ALONE = torch.load("alone.pt")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}

started = []


def watch(event, arguments):
    if event in ("socket.bind", "os.fork") or (
        event == "subprocess.Popen" and "python" in str(arguments[0])
    ):
        started.append((event, arguments))


sys.addaudithook(watch)


@pytest.fixture(autouse=True)
def as_a_new_script_that_opens_no_port_and_starts_no_process():
    def ports():
        return {link.laddr for link in psutil.Process().net_connections()}

    recipes.forget_the_last_script()
    place.warn_of_copies.cache_clear()
    paradev.ParallelDevice().close()  # MPI's own ports are open from here on.
    before, started[:] = ports(), []
    yield
    assert not started
    assert ports() <= before
    assert not psutil.Process().children()


def assert_together():
    total = torch.tensor(RANK + 1)
    dist.all_reduce(total)
    assert (dist.get_backend(), total.item()) == ("paradev", 3)


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_a_recipe_matches_one_process(name):
    model, rows = recipes.build_model(), []
    model.lm_head.register_forward_hook(lambda _, __, scores: rows.append(len(scores)))
    assert_close(recipes.run(name, Path("together", name), model), ALONE[name], rtol=0, atol=1e-6)
    assert rows == [4] * 6
    if name != "plain":  # That one destroys its group.
        assert_together()


@pytest.mark.parametrize("package", [lightning, lightning_fabric])
def test_fabric_matches_one_process(package):
    fabric, model = package.Fabric(), recipes.build_model()
    fabric.launch()
    parallel, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    sampler = DistributedSampler(recipes.DATASET)
    loader = fabric.setup_dataloaders(DataLoader(recipes.DATASET, 4, sampler=sampler))
    for _ in range(3):
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(parallel(**batch).loss)
            optimizer.step()
    assert_close(recipes.weights_of(model), ALONE["lightning"], rtol=0, atol=1e-6)
    with fabric.rank_zero_first():
        pass
    assert_together()


@pytest.mark.parametrize(
    "start",
    [
        accelerate.PartialState,
        accelerate.Accelerator,
        lambda: accelerate.Accelerator(cpu=True),
        lambda: TrainingArguments("unused", use_cpu=True).distributed_state,
        lambda: TrainingArguments("unused", ddp_backend="gloo").distributed_state,
        lambda: TrainingArguments("unused", ddp_backend="mpi").distributed_state,
        lambda: dist.init_process_group("gloo") or accelerate.Accelerator(),
    ],
)
def test_accelerate_finds_the_ranks(start):
    state = start()
    assert (state.process_index, state.local_process_index, state.num_processes) == (RANK, RANK, 2)
    assert accelerate.utils.gather(torch.tensor([RANK])).tolist() == [0, 1]
    assert_together()


def test_a_mismatch_in_a_library_names_the_scripts_line():
    with pytest.raises(paradev.InvalidArgumentError, match=r"test_libraries\.py:\d+"):
        accelerate.Accelerator().reduce(torch.zeros(RANK + 1))


def test_accelerate_is_never_alone_in_silence(caplog):
    dist.init_process_group("gloo")  # Or accelerate would start the accelerator's.
    with mock.patch("torch.accelerator.is_available", return_value=True):  # one it does not know
        assert accelerate.PartialState().num_processes == 1
    assert "accelerate has found 1 of the job's 2 ranks" in caplog.text


def fit(package, **options):
    """Takes a step on the rows 0 to 3, and gives the trainer, the weight and the logged mean."""

    class Task(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, x):
            return (self.weight * x).mean()

        def validation_step(self, x):
            self.log("mean", x.mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    trainer, task = package.Trainer(max_epochs=1, **QUIET, **options), Task()
    loader = DataLoader(torch.arange(4.0), batch_size=4)
    trainer.fit(task, loader, loader)
    return trainer, task.weight.item(), trainer.callback_metrics["mean"].item()


@pytest.mark.parametrize(
    ("package", "options"),
    [
        (lightning, {}),
        (pytorch_lightning, {}),
        (lightning, {"accelerator": "cpu", "devices": 2}),
        (lightning, {"strategy": "ddp"}),
        (lightning, {"num_nodes": 2}),
        (lightning, {"devices": 1, "num_nodes": 2}),
        (lightning, {"devices": "2", "strategy": "ddp_spawn"}),
        (lightning, {"strategy": "ddp_notebook_find_unused_parameters_true"}),
        (lightning, {"strategy": DDPStrategy(process_group_backend="mpi", start_method="spawn")}),
        (lightning, {"strategy": DDPStrategy(cluster_environment=LightningEnvironment())}),
        (lightning, {"strategy": DDPStrategy(timeout=timedelta(minutes=1)), "devices": 2}),
        (lightning, {"plugins": [LightningEnvironment()]}),
    ],
)
def test_lightning_finds_the_ranks(package, options):
    trainer, weight, mean = fit(package, **options)
    assert (trainer.global_rank, trainer.world_size, weight, mean) == (RANK, 2, -1.5, 1.5)
    assert trainer.train_dataloader.sampler.num_replicas == 2
    assert trainer.node_rank * trainer.num_devices + trainer.local_rank == RANK
    assert_together()


@pytest.mark.parametrize("options", [{"devices": 2}, {"num_nodes": 2}, {"strategy": "ddp_fork"}])
def test_fabric_launches_a_function_on_the_ranks(options):
    gathered = lightning.Fabric(**options).launch(lambda fabric: fabric.all_gather(RANK))
    assert gathered.tolist() == [0, 1]
    assert_together()


def test_a_trainer_still_pickles_as_it_must_for_a_loaders_workers():
    assert pickle.loads(pickle.dumps(lightning.Trainer(**QUIET))).global_rank == RANK


@pytest.mark.parametrize("kind", [lightning.Trainer, lightning.Fabric])
@pytest.mark.parametrize(
    "options",
    [
        {"devices": 3},
        {"num_nodes": 3},
        {"devices": 2, "num_nodes": 2},
        {"devices": 1, "strategy": "ddp"},
    ],
)
def test_a_count_that_is_not_the_jobs_is_refused(kind, options):
    with pytest.raises(paradev.InvalidArgumentError, match="but the job has 2 ranks"):
        kind(**options)


@pytest.mark.parametrize("options", [{"devices": 1}, {"strategy": "single_device"}])
def test_lightning_is_never_alone_in_silence(options, caplog):
    assert fit(lightning, **options)[0].world_size == 1
    assert "one device in a job of 2 ranks" in caplog.text


@pytest.fixture
def on_two_hosts():
    with (
        mock.patch.dict(os.environ, OMPI_COMM_WORLD_LOCAL_SIZE="1", MPI_LOCALNRANKS="1"),
        mock.patch.object(socket, "gethostname", return_value=f"host{RANK}"),
        mock.patch.object(place, "find", place.find.__wrapped__),
    ):
        for name in "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR":
            del os.environ[name]
        yield


def test_each_host_is_a_node(on_two_hosts):
    trainer, weight, _ = fit(lightning)
    assert (trainer.num_nodes, trainer.node_rank, trainer.local_rank, weight) == (2, RANK, 0, -1.5)


def test_accelerate_needs_no_address_on_several_hosts(on_two_hosts):
    assert accelerate.PartialState(backend="gloo").num_processes == 2
    assert_together()


@pytest.mark.parametrize(
    ("hosts", "options", "nodes", "ranks"),
    [
        ("abab", {}, 2, [(0, 0), (1, 0), (0, 1), (1, 1)]),
        ("aabb", {"devices": 2}, 2, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("aabb", {"devices": 4}, 1, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("aaab", {}, 1, [(0, 0), (0, 1), (0, 2), (1, 0)]),
        ("aaab", {"num_nodes": 2}, 2, [(0, 0), (0, 1), (1, 0), (1, 1)]),
    ],
)
def test_any_layout_of_hosts_gives_every_rank_its_share(hosts, options, nodes, ranks):
    for rank, expected in enumerate(ranks):
        with mock.patch.object(place, "find", return_value=place.Place(rank, list(hosts))):
            strategy = lightning.Fabric(**options).strategy
        assert strategy.distributed_sampler_kwargs == {"num_replicas": 4, "rank": rank}
        assert (strategy.num_nodes, (strategy.node_rank, strategy.local_rank)) == (nodes, expected)


def test_the_watch_sees_a_subprocess_and_a_port():
    subprocess.run([sys.executable, "-S", "-c", ""], check=True)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
    assert [event for event, _ in started] == ["subprocess.Popen", "socket.bind"]
    started.clear()

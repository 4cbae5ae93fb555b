"""Real jobs. Each pays for importing torch, so each checks much."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from jobs import HANG_SECONDS, MPI, run_script, start_program
from pytorch.training import train
from torch.testing import assert_close

import paradev

pytestmark = pytest.mark.torch

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

needs_survival = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")

PRELUDE = f"""
    import os, signal, sys, torch
    assert "LOCAL_RANK" in os.environ
    import paradev, paradev.torch
    import torch._dynamo  # An optimiser would, but a spare would then do it after the others.
    sys.path.append({str(HERE)!r})
    from training import train

    def die_if(condition):
        if condition:
            signal.raise_signal(signal.SIGKILL)

    device = paradev.ParallelDevice()
"""


@pytest.fixture(autouse=True)
def compiler_cache(tmp_path, monkeypatch):
    """An optimiser makes this folder, which would count as left behind by the job."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))


@pytest.fixture(scope="module")
def clean_hash():
    with paradev.ParallelDevice() as device:
        return train(device)[0]


@pytest.mark.job
@pytest.mark.slow
def test_on_three_ranks_and_then_with_kills_in_a_backward_pass_and_in_a_step(tmp_path, clean_hash):
    """One job, since the imports cost more than all the checks."""
    source = f"""
    import pytest

    options = ["--with-mpi", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "pytest_mpi"]
    assert pytest.main([*options, "--disable-plugin-autoload", {str(HERE / "ranks")!r}]) == 0
    if {MPI != "openmpi"}:  # Only Open MPI survives a kill.
        sys.exit()

    from paradev.torch import gradients
    gradients.BUCKET_BYTES = 1
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(3)))
    parallel = paradev.torch.DataParallel(model, device)
    model[0].weight.register_hook(lambda _: die_if(device.member == 2))
    loader = torch.utils.data.DataLoader(torch.arange(14.0)[:, None], 7)
    for x in parallel.shard(loader):
        model.zero_grad()
        try:
            (model(x) * x).mean().backward()
        except paradev.UnavailableError as error:
            print(error.ranks, device.shrink())
            (model(x) * x).mean().backward()
        print(round(model[2].bias.grad.item(), 4))  # the mean of the examples

    print(*train(device, inside=lambda step: die_if((device.member, step.number) == (0, 3))))
    """
    env = {"PYTEST_DEBUG_TEMPROOT": tmp_path}
    result = run_script(tmp_path, PRELUDE + source, 3, env=env, timeout=900)
    assert result.code == 0, result
    assert len(re.findall(r"\b\d+ passed.* in \d", result.stdout)) == 3, result
    if MPI == "openmpi":
        tried = [0, 1, 2, 3, 3, 4, 5, 6, 7]
        assert result.lines(1)[-4:] == ["(2,) [2]", "2.0", "10.0", f"{clean_hash} {tried}"], result


@pytest.mark.job
@pytest.mark.slow
@needs_survival
def test_a_spare_is_healed_to_the_same_bits(tmp_path, clean_hash):
    source = """
    inside = lambda step: die_if((device.member, step.number) == (0, 3))
    print(*train(device, inside=inside, workers=1, min_ranks=2))
    """
    result = run_script(tmp_path, PRELUDE + source, 2, options=["--spares", "1"])
    assert result.code == 0, result
    assert result.lines(1) == [f"{clean_hash} [0, 1, 2, 3, 3, 4, 5, 6, 7]"], result
    assert result.lines(2) == [f"{clean_hash} [3, 4, 5, 6, 7]"], result


@pytest.mark.job
@pytest.mark.slow
def test_the_manual_runs_under_mpirun(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/torch.md").read_text(), re.DOTALL)
    # This one goes first, since it must work before anything has imported paradev.
    blocks.sort(key=lambda block: "init_process_group" not in block)
    assert "import paradev" not in blocks[0]
    result = run_script(tmp_path, "\n".join(blocks), 2, "mpirun")
    assert result.code == 0, result
    for line in "local rank 0 of 2", "local rank 1 of 2", "epoch 2", "step 19", "streamed 100":
        assert line in result.stdout, result


def test_under_torchrun_the_error_gives_the_command():
    with (
        mock.patch.dict(os.environ, RANK="1", WORLD_SIZE="4"),
        pytest.raises(paradev.FailedPreconditionError, match=r"torchrun.*paradev run -n 4"),
    ):
        torch.distributed.init_process_group(backend="paradev")


@pytest.mark.job
@pytest.mark.slow
def test_autoloading_leaves_other_programs_alone_and_spawned_ranks_are_refused(tmp_path):
    (tmp_path / "script.py").write_text("""if True:
        import multiprocessing, os, sys, torch, torch.distributed as dist
        assert "paradev_autoload" in sys.modules and "paradev" not in sys.modules
        assert "RANK" not in os.environ and not dist.Backend._plugins

        forking = multiprocessing.get_context("fork")
        child = forking.Process(None, dist.init_process_group, args=["paradev"])
        child.start()
        child.join()

        dist.init_process_group("fake", rank=2, world_size=3)
        assert dist.get_rank() == 2
    """)
    env = os.environ | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    command = [sys.executable, tmp_path / "script.py", "--backend=paradev"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.returncode == 0, result
    assert "a process that a rank has spawned" in result.stderr, result


@pytest.mark.job
@pytest.mark.slow
@needs_survival
def test_fine_tuning_survives_a_kill_stops_early_and_ends_with_the_best_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    held_out, text = "abba\naaaa", "ab\nba\nabba\nbaab\naa\nb\n" + "abab\nbb\n" * 5
    (tmp_path / "text.txt").write_text(held_out + text, encoding="utf-8-sig", newline="\r\n")
    assert (tmp_path / "text.txt").stat().st_size // 10 == len(held_out)
    alphabet = "ab\u010a\u010d\u00ef\u00bb\u00bf"
    # The last four are how GPT-2 spells CR and the BOM, which would show if they got through.
    tokenizer = transformers.GPT2Tokenizer({c: i for i, c in enumerate(alphabet)}, [])
    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 7}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **plain, eos_token_id=7))
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "tiny")

    program = [ROOT / "mpirun_examples/finetune_gpt2.py", "text.txt", "--model=tiny", "--length=4"]
    program += ["--learning-rate=0.03", "--evaluate-every=2", "--patience=2", "--output=tuned"]
    with start_program(tmp_path, program, 2, options=["--fault=kill:rank=0,step=3"]) as job:
        result = job.finish()
    assert result.code == 0, result
    assert "step 3: lost a rank" in result.stdout, result
    assert "read again" not in result.stderr, result

    def loss_of(characters):
        tokens = torch.tensor(["ab\n".index(character) for character in characters])
        rows = torch.stack([tokens[start : start + 5] for start in range(0, len(tokens) - 1, 4)])
        return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.mT, rows[:, 1:])

    optimizer, losses, scores = torch.optim.AdamW(model.parameters(), 0.03), [], []
    while len(scores) < 3 or min(scores) in scores[-2:]:
        optimizer.zero_grad()
        loss = loss_of((text * 99)[32 * len(losses) :][:33])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        if len(losses) % 2 == 0:
            scores.append(loss_of(held_out).item())
            if scores[-1] == min(scores):
                best = model.lm_head.weight.detach().clone()
    printed = {int(n): float(x) for n, x in re.findall(r"(\d+): loss ([\d.]+)", result.stdout)}
    assert printed == pytest.approx(dict(enumerate(losses)), abs=1e-3), result
    [score] = re.findall(r"best held-out loss (\S+), writes 'ab", result.stdout)
    assert float(score) == pytest.approx(min(scores), abs=1e-3), result
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert_close(tuned.lm_head.weight, best, rtol=0, atol=1e-3)
    assert (model.lm_head.weight - best).abs().max() > 0.01

"""Which way whole weights travel, and what that leaves open in the job's store."""

import os
import time

import deepspeed
import models
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import RANK, engine_for, ours, sgd, train, whole
from models import Net, tokens, vectors
from safetensors.torch import load_file

from tests.jobs import RELEASING

EAGER = {"deepspeed": {"zero_optimization": RELEASING}}


def forbid_the_link(monkeypatch):
    def fail(*_):
        raise AssertionError("All ranks have come, so the job's backend should be used.")

    monkeypatch.setattr(ours("tensors.shard_server").Exchange, "fetch", fail)


@pytest.mark.ranks(EAGER, count=3)
def test_a_save_by_all_ranks_uses_the_jobs_backend(monkeypatch):
    forbid_the_link(monkeypatch)
    model = models.llama(2)
    train(engine_for(model, sgd(model)), tokens(RANK))
    expected = whole(model)
    time.sleep(RANK / 2)
    model.save_pretrained("by-three")
    state = {name: value.clone() for name, value in model.state_dict().items()}
    dist.barrier()
    for found in load_file("by-three/model.safetensors"), state:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.ranks(EAGER)
def test_so_does_the_trainers(tmp_path, monkeypatch):
    forbid_the_link(monkeypatch)
    rows, model = [{name: value[0] for name, value in tokens(0).items()}] * 4, models.llama(2)
    arguments = models.hf.TrainingArguments(tmp_path, max_steps=1, save_strategy="no", report_to=[])
    trainer = models.hf.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model("by-the-trainer")
    dist.barrier()
    torch.testing.assert_close(load_file("by-the-trainer/model.safetensors"), whole(model))


@pytest.mark.ranks(EAGER)
def test_lone_reads_and_writes_leave_no_keys_and_open_no_connection():
    def keys_after(rounds):
        for _ in range(rounds if RANK == 0 else 0):
            model.head.weight.data.mul_(model.blocks[0].up.weight.norm() * 0 + 1)
        dist.barrier()
        time.sleep(0.5)
        keys = ours("tensors.shard_server").current().store.list_keys()
        dist.barrier()
        return [key for key in keys if not key.startswith(("group", "dropped"))]

    model = Net(layers=2)
    train(engine_for(model, sgd(model)), vectors(RANK))
    before = connections_to_the_store()
    assert len(keys_after(70)) + 6 >= len(keys_after(30))
    assert connections_to_the_store() == before == 3


def connections_to_the_store():
    peers = [connection.raddr for connection in psutil.Process().net_connections()]
    return sum(peer.port == int(os.environ["MASTER_PORT"]) for peer in peers if peer)


@pytest.mark.ranks(EAGER)
def test_the_link_outlasts_the_time_that_it_had_to_connect(monkeypatch):
    deepspeed.init_distributed()
    link, store = ours("tensors.side_group"), dist.distributed_c10d._get_default_store()
    monkeypatch.setattr(link, "CONNECT_SECONDS", 1)
    dist.barrier()
    group, value = link.connect(dist.PrefixStore("a link", store), RANK, 2), torch.tensor(RANK)
    for late in 0, 1:
        time.sleep(1.5 * (late == RANK))
        (group.recv if RANK else group.send)([value], 1 - RANK, 0).wait()
    time.sleep(1.5 * RANK)
    group.barrier().wait()
    assert value == 0


@pytest.mark.long
def test_a_dead_link_is_named_at_the_start(launch, tmp_path):
    job = launch(tmp_path, EAGER, "dead_link.py")
    warning, error = job.stderr.split("trained and saved together")
    assert "warning: The ranks cannot reach one another through gloo" in warning
    assert "set GLOO_SOCKET_IFNAME" in error
    assert job.status == 1
    assert (tmp_path / "together/model.safetensors").exists()

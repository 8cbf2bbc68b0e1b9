"""What trains with the libraries alone trains with us, and what they fail on is mended."""

import copy

import deepspeed
import models
import pytest
import swap_files
import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, DummyOptim
from harness import DEVICE, RANK, on_device, ours, parity, sgd, whole
from models import Net, tokens, vectors

from tests.jobs import COMPILED

pytestmark = pytest.mark.ranks(COMPILED)


@pytest.mark.parametrize("buffers", [2, 5])
def test_a_block_has_more_weights_on_nvme_than_there_are_buffers(buffers, monkeypatch, tmp_path):
    swap_files.install(monkeypatch)
    nvme = {"device": "nvme", "nvme_path": str(tmp_path), "buffer_size": 4096}
    zero = {"offload_param": nvme | {"buffer_count": buffers, "max_in_cpu": 0}}
    model = models.checkpointed(models.llama(3))
    result = parity(model, tokens, zero_optimization=zero, aio={"block_size": 64})
    on_nvme = [p for p in model.model.layers[0].parameters() if p.ds_tensor.final_location]
    assert len(on_nvme) >= 7
    assert result.error < 1e-3
    assert result.compiled == ["3 x LlamaDecoderLayer"]


@pytest.mark.parametrize("frozen_first", [False, True])
def test_a_frozen_model_beside_the_trained_one(frozen_first):
    adam = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config={"optimizer": adam}))
    student, teacher = Net(layers=2), Net(layers=2).requires_grad_(False)
    if frozen_first:
        teacher = accelerator.prepare(teacher)
    student, optimizer = accelerator.prepare(student, DummyOptim(student.parameters(), lr=0.01))
    if not frozen_first:
        teacher = accelerator.prepare(teacher)

    def step():
        batch = on_device(vectors(RANK))
        loss = (student(**batch) - teacher(**batch)).square()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    first = step()
    accelerator.save_state(f"state-{frozen_first}")
    unbroken, weights = [step(), step()], whole(teacher)
    for weight in teacher.parameters():
        weight.ds_tensor.zero_()
    accelerator.load_state(f"state-{frozen_first}")
    assert [step(), step()] == unbroken != [first, first]
    torch.testing.assert_close(whole(teacher), weights, rtol=0, atol=0)
    assert student.get_lr() == [0.01]


def test_a_reference_model_of_trl_gets_no_warning(monkeypatch):
    from trl.models.utils import prepare_deepspeed

    accelerator, warnings = Accelerator(), []
    monkeypatch.setattr(ours("runtime.ranks"), "warn", warnings.append)
    prepare_deepspeed(models.llama(1), accelerator)
    assert warnings == []

    own = copy.deepcopy(accelerator.deepspeed_plugin.deepspeed_config)
    deepspeed.initialize(
        model=Net(layers=1), config=own | {"zero_optimization.reduce_bucket_size": True}
    )
    assert len(warnings) == 1


BATCH_OF_4 = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1}


def test_the_ranks_of_a_sequence_group_count_once():
    plugin = DeepSpeedPlugin(hf_ds_config=BATCH_OF_4 | {"sequence_parallel_size": 2})
    assert Accelerator(deepspeed_plugin=plugin).gradient_accumulation_steps == 4


def test_the_ranks_of_the_scripts_own_group_count_once(monkeypatch):
    class Parsed(Exception):
        pass

    def stop(config_class, **_):
        raise Parsed(config_class.gradient_accumulation_steps)

    class OneGroup:
        def get_data_parallel_world_size(self):
            return 1

    monkeypatch.setattr(deepspeed, "DeepSpeedEngine", stop)
    model = Net(layers=1).to(DEVICE)
    with pytest.raises(Parsed, match="4"):
        deepspeed.initialize(model=model, optimizer=sgd(model), mpu=OneGroup(), config=BATCH_OF_4)

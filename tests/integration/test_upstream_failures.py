"""The upstream failures that this project exists to end. BERT's and inference's are everyday."""

import accelerate
import deepspeed
import models
import pytest
import torch
import transformers
from accelerate.utils import set_module_tensor_to_device
from harness import (
    DEVICE,
    compile_counts,
    engine_for,
    on_device,
    parity,
    refused,
    sgd,
    train,
    whole,
)
from models import Net, tokens, vectors

from tests.jobs import COMPILED, RELEASING

on_two_ranks = pytest.mark.ranks(COMPILED)


@on_two_ranks
def test_zero_linear_only_in_eager_code():
    with deepspeed.zero.Init():
        model = Net()
    functions, graphs = [], []
    model.head.register_forward_hook(
        lambda module, args, output: functions.append(output.grad_fn.name()), prepend=True
    )
    train(engine_for(model, sgd(model)), vectors(0))
    assert "LinearFunctionForZeroStage3" in functions[0]

    layer = torch.nn.Linear(2, 2)
    torch.compile(lambda x: layer(x), backend=lambda g, _: graphs.append(g.code) or g)(
        torch.ones(2)
    )
    assert "_nn.linear" in graphs[0]
    assert "autograd_function" not in graphs[0]

    inputs = torch.randn(3, 5, 2)
    with torch.no_grad():
        without_gradients = layer(inputs)
    assert torch.equal(without_gradients, layer(inputs))
    assert not without_gradients.requires_grad


@pytest.mark.long
@pytest.mark.ranks(COMPILED | {"compiled_autograd": True})
@pytest.mark.parametrize("name", ["layer_norm", "bert"])
def test_compiled_autograd(name, monkeypatch):
    # DeepSpeed would pick Inductor for the backward, whatever the user's backend.
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", None)
    model, batch = (models.bert(1), tokens) if name == "bert" else (Net(layers=3), vectors)
    result = parity(model, batch)
    assert result.error < 1e-3
    assert result.backward_captures >= 1


WEIGHT = "blocks.0.up.weight"


@on_two_ranks
def test_a_whole_value_lands_in_the_shards():
    model, value = Net(layers=2), torch.arange(21 * 15).view(21, 15) % 7 / 8
    engine = engine_for(model, torch.optim.SGD(model.parameters(), lr=0), bf16={"enabled": True})
    set_module_tensor_to_device(model, WEIGHT, DEVICE, value=value)
    assert torch.equal(whole(model)[WEIGHT], value)
    train(engine, {"x": vectors(0)["x"].bfloat16()})
    assert torch.equal(whole(model)[WEIGHT], value)
    assert model.get_parameter(WEIGHT).ds_tensor.numel() == 158
    assert accelerate.dispatch_model(model, {"": DEVICE}) is model


@on_two_ranks
def test_moving_a_shard_is_refused_with_the_setting_to_use():
    model = engine_for(Net(layers=2), bf16={"enabled": True}).module
    with refused("bf16.enabled"):
        set_module_tensor_to_device(model, WEIGHT, DEVICE, dtype=torch.half)
    for move in (
        lambda: set_module_tensor_to_device(model, WEIGHT, "meta"),
        lambda: accelerate.dispatch_model(model, {"": "disk"}, offload_dir="disk"),
        lambda: accelerate.cpu_offload(model),
        lambda: accelerate.disk_offload(model, "disk"),
    ):
        with refused("offload_param.device"):
            move()


@on_two_ranks
def test_nested_from_pretrained():
    deepspeed.init_distributed()
    encoder, decoder = models.bert(2).config, models.bert(2).config
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id = config.pad_token_id = 0
    saved = transformers.EncoderDecoderModel(config)
    saved.save_pretrained("encoder-decoder")
    deepspeed.comm.barrier()
    with deepspeed.zero.Init():
        model = transformers.EncoderDecoderModel.from_pretrained("encoder-decoder")
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    first, second = train(engine_for(model.train(), sgd(model)), tokens(0))
    assert first == pytest.approx(saved(**tokens(0)).loss.item(), rel=1e-5)
    assert second < first


@on_two_ranks
def test_a_compiled_call_inside_an_open_init():
    batch = vectors(0)
    with deepspeed.zero.Init():
        model = Net()
        first, second = train(engine_for(model, sgd(model)), batch)
        function = torch.compile(
            lambda x: x.sin() + torch.ones(3, device=x.device), backend="aot_eager"
        )
        values = [function(torch.zeros(3)).tolist() for _ in range(3)]
        later = Net()
    assert first != second
    assert values == [[1, 1, 1]] * 3
    assert hasattr(later.head.weight, "ds_id")
    assert compile_counts()["graphs"] >= 3


def test_dynamo_is_first_needed_inside_an_open_init(launch, tmp_path):
    config = {"deepspeed": {"zero_optimization": RELEASING}}
    job = launch(tmp_path, config, "first_import.py", ranks=1)
    assert job.stdout == "LlamaForCausalLM\n", job.stderr


@on_two_ranks
def test_torch_is_as_it_was_after_an_exception(monkeypatch):
    def torch_as_it_is():
        names = [torch.empty, torch.zeros, torch.tensor, torch.arange, torch.nn.functional.linear]
        return [*names, torch.nn.Linear.__init__, torch.nn.Module.apply, torch.Tensor.__new__]

    monkeypatch.setattr(torch.nn.functional, "linear", torch._C._nn.linear)  # as before any engine
    before = torch_as_it_is()
    with pytest.raises(KeyError), deepspeed.zero.Init(), deepspeed.zero.Init():
        Net()
        raise KeyError
    assert torch_as_it_is() == before
    assert Net().head.weight.dim() == 2


@on_two_ranks
def test_a_class_defined_inside_init_keeps_its_decorator():
    """As transformers' models are, when the first use of one imports it."""

    def decorate(cls):
        inner = cls.__init__
        cls.__init__ = lambda self: inner(self) or setattr(self, "decorated", True)
        return cls

    with deepspeed.zero.Init():

        @decorate
        class Late(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(4))

        made = [Late()]
    made.append(Late())
    with deepspeed.zero.Init():
        made.append(Late())
    assert [hasattr(module, "decorated") for module in made] == [True, True, True]
    assert [hasattr(module.weight, "ds_id") for module in made] == [True, False, True]


@pytest.mark.skipif(DEVICE != "cpu", reason="DeepCompile runs here")
@on_two_ranks
def test_deepcompile_on_a_cpu_is_refused_before_the_model_is_built():
    with refused("DeepCompile needs CUDA"):
        deepspeed.zero.Init(config_dict_or_path={"compile": {"deepcompile": True}})


@on_two_ranks
def test_a_model_that_was_never_prepared():
    with deepspeed.zero.Init():
        model = models.llama(2)
    with refused("never prepared"):
        model(**on_device(tokens(0)))

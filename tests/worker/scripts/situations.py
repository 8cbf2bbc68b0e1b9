"""The situations of the upstream failures, and of saving."""

import copy
import os

import accelerate
import deepspeed
import models
import torch
import transformers
from accelerate.utils import set_module_tensor_to_device
from harness import (
    DEVICE,
    RANK,
    case,
    distance,
    engine_for,
    message_of,
    on_device,
    parity,
    run_cases,
    sgd,
    whole,
)
from models import Net, tokens, vectors
from safetensors.torch import load_file, save_file


def torch_as_it_is():
    names = [torch.empty, torch.zeros, torch.tensor, torch.arange, torch.nn.functional.linear]
    return [*names, torch.nn.Linear.__init__, torch.nn.Module.apply, torch.Tensor.__new__]


@case
def init_leaves_torch_alone():
    before = torch_as_it_is()

    def fail_inside():
        with deepspeed.zero.Init(), deepspeed.zero.Init():
            Net()
            raise KeyError

    message_of(fail_inside)
    return {"same": torch_as_it_is() == before, "later_is_whole": Net().head.weight.dim() == 2}


@case
def class_defined_inside_init():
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
    return {
        "decorated": [hasattr(module, "decorated") for module in made],
        "sharded": [hasattr(module.weight, "ds_id") for module in made],
    }


def train(engine, batch, steps=2):
    losses = []
    for _ in range(steps):
        output = engine(**on_device(batch))
        loss = getattr(output, "loss", output)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


@case
def nested_from_pretrained():
    encoder, decoder = models.bert(2).config, models.bert(2).config
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id = config.pad_token_id = 0
    saved = transformers.EncoderDecoderModel(config)
    saved.save_pretrained("encoder-decoder")
    deepspeed.comm.barrier()
    with deepspeed.zero.Init():
        model = transformers.EncoderDecoderModel.from_pretrained("encoder-decoder")
    sharded = all(hasattr(p, "ds_id") for p in model.parameters())
    losses = train(engine_for(model.train(), sgd(model)), tokens(0))
    return {"sharded": sharded, "losses": losses, "expected": saved(**tokens(0)).loss.item()}


@case
def compiled_call_inside_init():
    with deepspeed.zero.Init():
        model = Net()
        losses = train(engine_for(model, sgd(model)), vectors(0))
        function = torch.compile(lambda x: x.sin() + torch.ones(3), backend="aot_eager")
        values = [function(torch.zeros(3)).tolist() for _ in range(3)]
        later = Net()
    return {"losses": losses, "values": values, "still_open": hasattr(later.head.weight, "ds_id")}


@case
def linear_function():
    with deepspeed.zero.Init():
        model = Net()
    seen = []
    model.head.register_forward_hook(
        lambda m, a, out: seen.append(out.grad_fn.name()), prepend=True
    )
    train(engine_for(model, sgd(model)), vectors(0))
    graphs = []
    layer = torch.nn.Linear(2, 2)
    torch.compile(lambda x: layer(x), backend=lambda g, _: graphs.append(g.code) or g)(
        torch.ones(2)
    )
    return {"eager": seen[0], "compiled": graphs[0]}


@case
def set_tensor():
    model = Net(layers=2)
    engine = engine_for(model, torch.optim.SGD(model.parameters(), lr=0), bf16={"enabled": True})
    value = torch.arange(21 * 15).view(21, 15) % 7 / 8
    name = "blocks.0.up.weight"
    set_module_tensor_to_device(model, name, DEVICE, value=value)
    after_set = whole(model)[name]
    train(engine, {"x": vectors(0)["x"].bfloat16()})
    return {
        "lands": torch.equal(after_set, value),
        "survives_a_step": torch.equal(whole(model)[name], value),
        "shard": model.get_parameter(name).ds_tensor.numel(),
        "dtype": message_of(set_module_tensor_to_device, model, name, DEVICE, dtype=torch.half),
        "meta": message_of(set_module_tensor_to_device, model, name, "meta"),
        "disk": message_of(accelerate.dispatch_model, model, {"": "disk"}, offload_dir="disk"),
        "cpu_offload": message_of(accelerate.cpu_offload, model),
        "disk_offload": message_of(accelerate.disk_offload, model, "disk"),
        "dispatch_in_place": accelerate.dispatch_model(model, {"": DEVICE}) is model,
    }


@case
def unprepared():
    with deepspeed.zero.Init():
        model = models.llama(2)
    return {"message": message_of(model, **on_device(tokens(0)))}


@case
def deepcompile_on_cpu():
    def build():
        with deepspeed.zero.Init(config_dict_or_path={"compile": {"deepcompile": True}}):
            raise AssertionError("the model would be built here")

    return {"message": message_of(build)}


def trained_llama():
    model = models.llama(2, tie_word_embeddings=True)
    engine = engine_for(model, sgd(model))
    train(engine, tokens(RANK))
    return engine, whole(model)


def loaded(folder):
    return whole(transformers.AutoModelForCausalLM.from_pretrained(folder))


@case
def saves():
    engine, expected = trained_llama()
    engine.module.save_pretrained("by-all")
    if RANK == 0:
        engine.module.save_pretrained("by-one")
        torch.save(engine.module.state_dict(), "state.pt")
        engine.save_16bit_model("gathered-by-one")
    if RANK == 1:
        copies = {k: v.clone() for k, v in engine.module.state_dict().items()}
        save_file(copies, "copies.safetensors")
    deepspeed.comm.barrier()
    snapshot = copy.deepcopy(engine.module.state_dict())
    train(engine, tokens(RANK))
    found = {
        "save_pretrained on all ranks": loaded("by-all"),
        "save_pretrained on one rank": loaded("by-one"),
        "torch.save": torch.load("state.pt"),
        "save_16bit_model on one rank": torch.load("gathered-by-one/pytorch_model.bin"),
        "copies on rank 1": load_file("copies.safetensors"),
        "snapshot": snapshot,
    }
    keys = sorted(found["torch.save"]) == sorted(models.llama(2).state_dict())
    return {"distances": {k: distance(expected, v) for k, v in found.items()}, "plain_keys": keys}


@case
def adapter():
    import peft

    model = peft.get_peft_model(models.llama(2), peft.LoraConfig(r=2, init_lora_weights=False))
    engine = engine_for(model, sgd(model))
    train(engine, tokens(RANK))
    expected = {k.replace(".default", ""): v for k, v in whole(model).items() if "lora_" in k}
    if RANK == 0:
        model.save_pretrained("adapter")
    deepspeed.comm.barrier()
    engine.save_checkpoint("adapter-checkpoint")
    found = load_file("adapter/adapter_model.safetensors")
    return {"distance": distance(expected, found), "keys": sorted(found) == sorted(expected)}


@case
def placeholders():
    engine, expected = trained_llama()
    state = {name: p.data for name, p in engine.module.named_parameters()}
    message = message_of(torch.save, {"model": state}, "empty.pt") if RANK == 0 else ""
    deepspeed.comm.barrier()
    rescued = load_file("run/rescued-weights/model.safetensors")
    return {
        "message": message,
        "written": os.path.exists("empty.pt"),
        "distance": distance(expected, rescued),
    }


@case
def checkpoint():
    engine, expected = trained_llama()
    engine.save_checkpoint("checkpoint")
    if RANK == 0:
        torch.save(expected, "checkpoint-weights.pt")
    return {"next_losses": train(engine, tokens(RANK))}


@case
def resume():
    model = models.llama(2, tie_word_embeddings=True)
    engine = engine_for(model, sgd(model))
    engine.load_checkpoint(os.environ["CHECKPOINT"])
    return {"next_losses": train(engine, tokens(RANK))}


@case
def stages():
    stages = [parity(Net(), vectors, zero_optimization={"stage": n}) for n in (0, 1, 2)]
    return {"errors": [result["error"] for result in stages]}


@case
def one_kernel():
    model, x = models.Flat().to(DEVICE), on_device(vectors(0))
    with torch.no_grad():
        return {"error": float((model(**x) - engine_for(model)(**x)).abs())}


@case
def layer_norm():
    return parity(Net(layers=3), vectors)


@case
def bert():
    return parity(models.bert(1), tokens)


if __name__ == "__main__":
    run_cases()

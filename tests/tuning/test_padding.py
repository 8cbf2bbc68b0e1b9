"""Padding is left out where nothing reads it, and the training is the padded one."""

import contextlib
import copy

import models
import peft
import pytest
import torch
import transformers as hf
from harness import (
    DEVICE,
    RANK,
    default_loss,
    engine_for,
    on_device,
    ours,
    parity,
    refused,
    sgd,
    start_anew,
)
from models import checkpointed
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.jobs import COMPILED, RELEASING

EAGER = {"deepspeed": {"zero_optimization": RELEASING}}
pytestmark = pytest.mark.ranks(EAGER)
TUNED = "padding left out"


def ragged(seed, left=False, prompt=2, width=12):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 8, (4, 1), generator=generator)
    place = torch.arange(width) - (width - lengths) * left
    real = (place >= 0) & (place < lengths)
    ids = torch.randint(3, models.VOCABULARY, real.shape, generator=generator) * real
    labels = ids.masked_fill(~real | (place < prompt), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def tiny(kind, auto=hf.AutoModelForCausalLM, **own):
    heads = {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "num_hidden_layers": 3}
    return auto.from_config(hf.AutoConfig.for_model(kind, **models.SMALL | heads | own))


def with_lora(model, **options):
    adapter = peft.LoraConfig(r=2, lora_alpha=0.2, init_lora_weights=False, **options)
    return peft.get_peft_model(model, adapter)


@pytest.fixture
def shares(monkeypatch):
    """For each call with padding to leave out, the share of its positions that it computed."""
    checks, found = ours("tuning.padding.checks"), []
    plan = checks.tokens_for

    def noting(*args, **options):
        tokens = plan(*args, **options)
        found.append(len(tokens.take) / tokens.put.numel())
        return tokens

    monkeypatch.setattr(checks, "tokens_for", noting)
    return found


GAIN = {
    "llama": lambda: models.llama(3),
    "checkpointed": lambda: checkpointed(models.llama(3)),
    "reentrant": lambda: checkpointed(models.llama(3), reentrant=True),
    "eager attention": lambda: models.llama(3, attn_implementation="eager"),
    "gpt2": lambda: models.gpt2(3),
    "bert": lambda: models.bert(3),
    "convolution": lambda: tiny("lfm2", layer_types=["conv", "full_attention", "conv"]),
    "window": lambda: tiny("mistral", sliding_window=4),
    "router loss": lambda: models.mixtral(2, output_router_logits=True, router_aux_loss_coef=0.1),
    "lora": lambda: with_lora(models.llama(3), target_modules="all-linear"),
    "lora on top": lambda: with_lora(models.llama(3), layers_to_transform=[2]),
}


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("name", GAIN)
def test_the_updates_are_the_padded_ones(name, left, shares):
    if models.OLD_TRANSFORMERS and name == "router loss":
        pytest.skip("Its experts are a list of modules.")
    result = parity(GAIN[name](), lambda seed: ragged(seed, left))
    assert result.error < 1e-4 and result.record.tuning[TUNED]
    assert shares[0] == 1 and max(shares[1:]) < 0.7


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("name", ["llama", "checkpointed", "lora"])
def test_more_lengths_need_no_more_graphs(name, stage, shares):
    start_anew(COMPILED | {"memory_budget": "auto"}, f"deepspeed.zero_optimization.stage={stage}")
    graphs = []

    def count(*_):
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    def batch(seed):
        return ragged(seed, width=10 + seed // 2)

    result = parity(GAIN[name](), batch, steps=7, between=count)
    assert result.error < 1e-4 and not result.breaks and not result.warnings
    assert graphs[3] == graphs[-1] and len(set(shares)) > 4


def test_an_mlp_runs_on_the_needed_tokens_unless_a_hook_wants_the_layout():
    model, seen = models.llama(2, hidden_act="gelu_pytorch_tanh"), []
    engine, act = engine_for(model, sgd(model)), model.model.layers[1].mlp.act_fn
    act.forward = lambda x: seen.append(x.shape) or torch.tanh(x)
    for number in range(3):
        if number == 2:
            act.register_forward_hook(lambda *_: None)
        engine.backward(default_loss(engine, on_device(batch := ragged(0))))
    assert seen == [(48, 24), (batch["attention_mask"].sum() + 1, 24), (4, 12, 24)]


@pytest.mark.parametrize("config", [EAGER, COMPILED], ids=["eager", "compiled"])
def test_dropout_draws_the_same(config, shares):
    start_anew(config)

    def seeded(model, batch):
        torch.manual_seed(int(batch["input_ids"].sum()))
        return default_loss(model, batch)

    model = with_lora(models.llama(2, attention_dropout=0.2), lora_dropout=0.3)
    assert parity(model, ragged, loss=seeded).error < 1e-4 and shares[-1] < 1


def test_two_forwards_and_a_scripts_checkpoints(shares):
    class Checkpointed(hf.models.llama.modeling_llama.LlamaDecoderLayer):
        def __call__(self, *args, **kwargs):
            return checkpoint(super().__call__, *args, use_reentrant=False, **kwargs)

    def both(model, batch):
        other = {name: value.flip(0)[:, :-1] for name, value in batch.items()}
        return model(**batch, use_cache=False).loss + model(**other, use_cache=False).loss

    for layer in (model := models.llama(3)).model.layers:
        layer.__class__ = Checkpointed
    assert parity(model, ragged, loss=both).error < 1e-4 and shares[-1] < 1


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.up, self.down, self.mix = nn.Linear(8, 8), nn.Linear(8, 8), mix

    def forward(self, x):
        return x + self.down(self.mix(self.up(x)))


class Own(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.embed = nn.Embedding(models.VOCABULARY, 8)
        self.layers = nn.ModuleList(Mixing(mix) for _ in range(3))

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return (x.square().mean(-1) * attention_mask).mean()


def with_a_capacity(x):
    place = (x[..., 0] > 0).flatten().cumsum(0).view(*x.shape[:2], 1)
    return x * (place < 12)


def by_the_batchs_choices(choose):
    return lambda: Own(lambda x: x * choose(x).float().mean())


def reads_all_logits(model, batch):
    return model(**batch).logits.square().mean()


READERS = {
    "the loss": (lambda: models.llama(2), reads_all_logits, "a gradient reaches a pad"),
    "a mean": (lambda: Own(lambda x: x - x.mean(1, True)), default_loss, "a gradient reaches"),
    "a capacity": (lambda: Own(with_a_capacity), default_loss, "calls `"),
    "a statistic": (lambda: Own(lambda x: x / x.detach().std()), default_loss, "calls `detach`"),
    "a maximum's place": (
        by_the_batchs_choices(lambda x: x.max(dim=-1)[1]),
        default_loss,
        "`mean`",
    ),
    "the top two": (by_the_batchs_choices(lambda x: x.topk(2)[1]), default_loss, "`mean`"),
}


@pytest.mark.parametrize("name", READERS)
def test_what_reads_pads_stays_padded(name, shares, capsys):
    build, loss, reason = READERS[name]
    result = parity(build(), ragged, loss=loss)
    assert result.error < 1e-4 and result.record.tuning[TUNED] is False and shares == [1]
    assert RANK or reason in capsys.readouterr().err


def test_frozen_layers_that_read_pads_compute_them(shares):
    model = Own(lambda x: x - x.mean(1, True)).requires_grad_(False)
    model.layers[2].mix = torch.tanh
    model.layers[2].requires_grad_(True)
    assert parity(model, ragged).error < 1e-4 and shares[-1] < 1


def test_a_label_that_reads_a_pad_gets_its_own_check(shares):
    def batch(seed):
        return ragged(seed, left=True, prompt=2 * (seed < 4))

    model = models.llama(2, attn_implementation="eager")
    assert parity(model, batch, steps=4).error < 1e-4
    assert shares[1] < 1 and shares[2] == 1


@pytest.mark.parametrize("config", [EAGER, COMPILED], ids=["eager", "compiled"])
def test_a_loss_that_begins_to_read_pads_takes_no_update(config):
    def shards(model):
        return [weight.ds_tensor.clone() for weight in model.parameters()]

    def run(engine):
        for loss in default_loss, default_loss, reads_all_logits:
            before[:] = shards(engine.module)
            engine.backward(loss(engine, on_device(ragged(RANK))))
            engine.step()

    before = []
    start_anew(config)
    engine = engine_for(model := models.llama(2), sgd(model))
    with refused("--set tuning.skip_padding=false"):
        run(engine)
    assert all(map(torch.equal, shards(model), before))
    start_anew(config, "tuning.skip_padding=false")
    run(engine_for(model := models.llama(2), sgd(model)))


@pytest.mark.parametrize("config", [EAGER, COMPILED], ids=["eager", "compiled"])
@pytest.mark.parametrize("reads_pads", [False, True])
def test_autograd_grad_is_checked_too(config, reads_pads):
    def step(is_probed):
        output = engine(inputs_embeds=embedded, **batch)
        if is_probed:
            probed = output.logits if reads_pads else output.logits[batch["attention_mask"] > 0]
            torch.autograd.grad(probed.square().sum(), embedded, retain_graph=True)
        engine.backward(output.loss)
        engine.step()

    start_anew(config, "deepspeed.zero_optimization.stage=2")
    engine, batch = engine_for(model := models.llama(2), sgd(model)), on_device(ragged(0))
    shape = *batch.pop("input_ids").shape, model.config.hidden_size
    embedded = torch.randn(shape, device=DEVICE, requires_grad=True)
    step(is_probed=False)
    with refused("skip_padding=false") if reads_pads else contextlib.nullcontext():
        step(is_probed=True)
    assert engine.global_steps == 2 - reads_pads


def test_only_a_call_that_has_passed_skips_without_gradients(shares):
    start_anew({"deepspeed": {"zero_optimization": {"stage": 2}}})
    plain, batch = copy.deepcopy(model := models.llama(2)).to(DEVICE), on_device(ragged(0))
    engine, real, wanted = (
        engine_for(model, sgd(model)),
        batch["attention_mask"] > 0,
        plain(**batch),
    )
    with torch.no_grad():
        torch.testing.assert_close(engine(**batch).logits, wanted.logits)
    engine.backward(engine(**batch).loss)
    with torch.no_grad():
        logits = engine(**batch).logits
        engine.eval()
        torch.testing.assert_close(engine(**batch).logits, wanted.logits)
    torch.testing.assert_close(logits[real], wanted.logits[real])
    assert logits.isfinite().all() and len(shares) == 2 and shares[1] < 1
    torch.testing.assert_close(copy.deepcopy(model).train()(**batch).logits, wanted.logits)


def test_a_decoder_has_positions_of_its_own(shares):
    def batch(seed):
        labels = ragged(seed + 9, prompt=0, width=12 if seed > 1 else 9)["labels"]
        return ragged(seed) | {"labels": labels}

    assert parity(models.t5(), batch).error < 1e-4 and shares[-1] < 1


def test_a_batch_without_padding_leaves_the_model_as_it_is():
    def batch(seed):
        return (full := models.tokens(seed)) | {"attention_mask": full["input_ids"] * 0 + 1}

    result = parity(model := models.llama(2), batch)
    assert TUNED not in result.record.tuning
    assert "forward" not in vars(model.model.layers[0].mlp)


def test_the_budget_counts_the_tokens_that_are_computed():
    start_anew(EAGER | {"memory_budget": "auto"})
    engine, counts = engine_for(model := models.llama(2), sgd(model)), []
    for _ in range(2):
        loss = default_loss(engine, on_device(batch := ragged(0)))
        sizes = ours("step.step").step_of(engine).budget.current.sizes
        counts += [size[0] for key, size in sizes.items() if key[-1] == "computed tokens"]
        engine.backward(loss)
    assert counts == [48, batch["attention_mask"].sum()]


def by_the_trainer(model, rows, callbacks, **options):
    return hf.Trainer(model, hf.TrainingArguments(**options), None, rows, callbacks=callbacks)


def by_trl(model, rows, callbacks, **options):
    trl = pytest.importorskip("trl")
    import datasets
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    texts = [row["input_ids"][row["attention_mask"] > 0].tolist() for row in rows]
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(bf16=False, **options),
        train_dataset=datasets.Dataset.from_dict({"input_ids": texts}),
        processing_class=hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
        callbacks=callbacks,
    )


@pytest.mark.parametrize(
    ("build", "room"), [(by_the_trainer, None), (by_the_trainer, 0), (by_trl, None)]
)
def test_ranks_vote_once_for_the_batches_that_the_trainer_has_fetched(build, room, monkeypatch):
    from tests.tuning.test_budget import limit_room

    start_anew(EAGER | {"memory_budget": "auto"})
    if room is not None:
        limit_room(monkeypatch).bytes = room
    votes, by_step = [], []
    monkeypatch.setattr(ours("sharding.check"), "note_vote", lambda: votes.append(1))

    class Counting(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            by_step.append(len(votes) - sum(by_step))

    rows = [{name: value[0] for name, value in ragged(n).items()} for n in range(64)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 5}
    options |= {"output_dir": "votes", "save_strategy": "no", "report_to": []}
    build(models.llama(2), rows, [Counting()], **options).train()
    assert by_step[0] == 4 and by_step[-1] == (1 if room is None else 4)


@pytest.mark.parametrize(("printed", "syncs"), [({}, False), ({"steps_per_print": 10}, True)])
def test_the_throughput_timer_waits_for_the_device_only_if_it_is_read(printed, syncs):
    engine = engine_for(model := models.llama(2), sgd(model), **printed)
    assert engine.tput_timer.config.synchronized == syncs

"""Models and ways of training, each against plain eager torch."""

import copy

import models
import torch
from harness import DEVICE, RANK, case, engine_for, message_of, on_device, parity, run_cases
from models import Net, tokens, vectors


@case
def llama_tied():
    return parity(models.llama(tie_word_embeddings=True), tokens)


@case
def gpt2():
    return parity(models.gpt2(), tokens)


@case
def t5():
    return parity(models.t5(), tokens)


@case
def mixtral():
    # 12 tokens a rank and 16 experts: some get none.
    return parity(models.mixtral(), tokens)


@case
def vit():
    return parity(models.vit(), models.images)


@case
def own_loss():
    """No labels, so the model builds its default key-value cache."""

    def loss(model, batch):
        output = model(input_ids=batch["input_ids"])
        assert output.past_key_values.get_seq_length(9) == 6
        return output.logits.logsumexp(-1).mean()

    return parity(models.llama(), tokens, loss=loss)


@case
def plain_module():
    return parity(Net(), vectors)


@case
def no_repeated_block():
    return parity(models.Flat(), vectors)


@case
def block_called_three_times():
    return parity(Net(lambda blocks, x: models.run_each([*blocks] * 3, x), layers=4), vectors)


@case
def two_forwards():
    def loss(model, batch):
        return model(x=batch["x"]) + model(x=batch["x"].flip(1))

    return parity(Net(), vectors, loss=loss)


@case
def keywords_only():
    gathered = []

    def call(blocks, x):
        for block in blocks:
            x = block(x=x)
            if hasattr(block, "ds_id"):
                x.register_hook(
                    lambda _: gathered.append(sum(b.up.weight.dim() == 2 for b in blocks))
                )
        return x

    zero = {"stage3_prefetch_bucket_size": 0}
    return parity(Net(call), vectors, zero_optimization=zero) | {"most_gathered": max(gathered)}


@case
def part_of_a_block_called_directly():
    return parity(Net(lambda blocks, x: models.run_each(blocks, blocks[3].norm(x))), vectors)


@case
def different_experts_on_each_rank():
    def call(blocks, x):
        choice = int(x[0, 0])
        for block in blocks:
            x = block(x, choice)
        return x

    def batch(seed):
        x = vectors(seed)["x"]
        x[0, 0] = seed % 2
        return {"x": x}

    small = {"reduce_bucket_size": 500}
    return parity(Net(call, models.Experts, layers=4), batch, zero_optimization=small)


@case
def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return parity(peft.get_peft_model(models.llama(), config), tokens)


@case
def frozen_embeddings():
    model = models.llama()
    model.get_input_embeddings().requires_grad_(False)
    return parity(model, tokens)


@case
def checkpointing():
    return parity(models.checkpointed(models.llama()), tokens)


@case
def reentrant_checkpointing():
    return parity(models.checkpointed(models.llama(), reentrant=True), tokens)


@case
def checkpointing_round_blocks():
    def call(blocks, x):
        for number, block in enumerate(blocks):
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=number % 2 == 1)
        return x

    return parity(Net(call), vectors)


@case
def accumulation_and_clipping():
    return parity(Net(), vectors, gradient_accumulation_steps=3, gradient_clipping=0.05)


@case
def clipping_large_weights():
    model = Net(layers=2)
    model.head = torch.nn.Sequential(torch.nn.Linear(15, 20_000), torch.nn.Linear(20_000, 1))
    return parity(model, vectors, gradient_clipping=0.05)


@case
def small_buckets():
    """Many reduces are under way at once, and a block's weights get a second gradient meanwhile."""

    def call(blocks, x):
        x = x.clone().requires_grad_()  # or a reentrant checkpoint has no backward
        for block in [blocks[0], *blocks, blocks[1]]:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
        return x

    small = {"reduce_bucket_size": 500}
    return parity(
        Net(call, layers=3), vectors, zero_optimization=small, gradient_accumulation_steps=2
    )


@case
def adamw():
    def optimizer(model):
        decayed = [p for p in model.parameters() if p.dim() > 1]
        rest = {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0}
        return torch.optim.AdamW([{"params": decayed}, rest], lr=0.01, weight_decay=0.1)

    return parity(Net(), vectors, optimizer=optimizer)


@case
def bf16():
    def loss(model, batch):
        return model(x=batch["x"].to(next(model.parameters()).dtype))

    model = Net(layers=2).bfloat16().float()
    result = parity(model, vectors, loss=loss, bf16={"enabled": True})
    return result | {"dtype": str(model.head.weight.dtype)}


@case
def offload():
    to_cpu = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    return parity(Net(), vectors, zero_optimization=to_cpu, zero_force_ds_cpu_optimizer=False)


@case
def varying_lengths():
    return parity(
        models.llama(), lambda seed: tokens(seed, 4 + seed), gradient_accumulation_steps=4
    )


@case
def generate():
    def same_tokens(engine, plain):
        prompt = tokens(100 + RANK)["input_ids"].to(DEVICE)
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        ours, theirs = (m.eval().generate(prompt, **options) for m in (engine.module, plain))
        engine.train(), plain.train()
        return torch.equal(ours, theirs)

    return parity(models.llama(), tokens, between=same_tokens)


@case
def bert_train_evaluate_train():
    def same_loss(engine, plain):
        with torch.no_grad():
            engine.eval(), plain.eval()
            losses = [model(**on_device(tokens(50))).loss for model in (engine, plain)]
        engine.train(), plain.train()
        return torch.allclose(*losses, rtol=1e-4)

    return parity(models.bert(), tokens, between=same_loss)


@case
def reference_model():
    frozen = Net().requires_grad_(False).to(DEVICE)
    plain_reference, reference = copy.deepcopy(frozen), engine_for(frozen.eval())

    def loss(model, batch):
        with torch.no_grad():
            target = (plain_reference if isinstance(model, Net) else reference)(**batch)
        return (model(**batch) - target).square()

    return parity(Net(), vectors, loss=loss)


@case
def inference():
    model = models.llama().to(DEVICE).eval()
    ids = tokens(RANK)["input_ids"].to(DEVICE)
    with torch.no_grad():
        expected = model(ids).logits
        engine = engine_for(model)
        return {
            "difference": max(float((engine(ids).logits - expected).abs().max()) for _ in "abc")
        }


@case
def late_hook():
    engine = engine_for(Net().to(DEVICE))
    before = engine(**on_device(vectors(0)))
    engine.module.blocks[5].up.register_forward_hook(lambda module, args, output: output * 0)
    return {"called": bool(engine(**on_device(vectors(0))) != before)}


@case
def script_compiles_the_model():
    return parity(Net(), vectors, wrap=torch.compile)


@case
def script_compiles_the_engine():
    def again(engine, plain):
        engine.compile()
        return torch.compile(engine) is engine

    return parity(Net(), vectors, between=again)


@case
def script_compiles_its_blocks():
    def wrap(model):
        model.blocks[0].compile()
        model.blocks[1].forward = torch.compile(model.blocks[1].forward)
        model.blocks[2] = torch.compile(model.blocks[2])
        return model

    return parity(Net(), vectors, wrap=wrap)


@case
def mistake_in_a_block():
    engine = engine_for(Net())
    return {"message": message_of(engine, torch.zeros(4, 14, device=DEVICE))}


if __name__ == "__main__":
    run_cases()

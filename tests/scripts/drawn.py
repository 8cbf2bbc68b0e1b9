"""Small models and training loops, drawn from a seed."""

import dataclasses
import random

import torch
import toy_optimizers
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 5
# torch may end a recompute at its last saved tensor, and then leaves later effects out.
OPTIONS = {"use_reentrant": False, "early_stop": False}


@dataclasses.dataclass
class Record:
    hidden: torch.Tensor


class Holder:
    def __init__(self, hidden):
        self.hidden = hidden


class Block(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.output, self.norm = draw.output, nn.LayerNorm(WIDTH)
        self.checkpointed, self.effect = draw.inner_checkpoint, draw.effect
        self.breaks = draw.breaks
        self.register_buffer("scale", torch.ones(()), persistent=draw.effect == "saved buffer")
        self.text, self.image = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def along(self, x, route):
        """A recompute changes the scale again, so skipping one would change the gradients."""
        if self.effect == "new buffer":
            self.scale = self.scale * 0.8
        elif self.effect:
            self.scale.mul_(0.8)
        for name in route:
            x = x + getattr(self, name)(self.norm(x) * self.scale.clone()).tanh()
        return x

    def forward(self, x, route):
        given, x = x, x if torch.is_tensor(x) else x[-1]
        if self.breaks:
            torch._dynamo.graph_break()
        is_checkpointed = self.checkpointed == "always" or (self.checkpointed and len(route) > 1)
        x = checkpoint(self.along, x, route, **OPTIONS) if is_checkpointed else self.along(x, route)
        if self.output == "dict":
            given[-1] = x
        elif self.output == "list":
            given.append(x)
        else:
            return {"record": Record, "object": Holder, "tuple": lambda x: (x, None)}.get(
                self.output, lambda x: x
            )(x)
        return None


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw
        self.first, self.tower = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(draw) for _ in range(3))
        self.head = nn.Linear(WIDTH, WIDTH)
        if draw.shared == "ends":
            self.head.weight = self.first.weight
        if draw.shared == "blocks":
            self.blocks[2].text.weight = self.blocks[0].text.weight
        for name in draw.frozen:
            self.get_submodule(name).requires_grad_(False)

    def through(self, block, x, route):
        output = self.draw.output
        call = block.forward if self.draw.call == "forward" else block
        given = {"dict": {-1: x}, "list": [x]}.get(output, x)
        result = call(x=given, route=route) if self.draw.call == "keywords" else call(given, route)
        if output in ("dict", "list"):
            return given[-1]
        return result[0] if output == "tuple" else getattr(result, "hidden", result)

    def get_output_embeddings(self):
        return self.head

    def through_all(self, x, routes):
        for block, route in zip(self.blocks, routes, strict=True):
            if self.draw.checkpointed:
                x = checkpoint(self.through, block, x, route, **OPTIONS)
            else:
                x = self.through(block, x, route)
        return x

    def require_the_last_block_released(self, _):
        weight = next(self.blocks[2].parameters())  # by its name, ZeRO-3 would gather it
        assert weight.ds_status.name == "NOT_AVAILABLE"

    def forward(self, seed, labels, attention_mask=None):
        choose = random.Random(seed)
        x = torch.randn(*labels.shape, WIDTH, generator=torch.Generator().manual_seed(seed))
        x = self.first(x.to(labels.device))
        for _ in range(choose.randrange(3) if self.draw.optional else 1):
            x = self.tower(x).tanh()
        if x.requires_grad and self.draw.releases and hasattr(next(self.parameters()), "ds_id"):
            x.register_hook(self.require_the_last_block_released)
        ways = [(), ("text",), ("image",), ("image", "text"), ("text", "text")]
        routes = [choose.choice(ways) for _ in self.blocks]
        for block in self.blocks if self.draw.effect else ():
            block.scale.fill_(1)
        if self.draw.outer_checkpoint:
            x = checkpoint(self.through_all, x, routes, **OPTIONS)
        else:
            x = self.through_all(x, routes)
        logits = self.head(x)
        return nn.functional.cross_entropy(logits.view(-1, WIDTH), labels.view(-1)), logits


def loss_of(draw, ranks):
    def loss(model, batch):
        seed, inputs = int(batch["seed"]), {"labels": batch["labels"]}
        if draw.padded:
            # One batch in three has no pad.
            mask = (torch.arange(3) < torch.tensor([[3], [1 + seed % 3]])).to(
                batch["labels"].device
            )
            labels = batch["labels"].repeat(2, 1).masked_fill(~mask, -100)
            inputs = {"labels": labels, "attention_mask": mask}
        if draw.evaluates and seed // ranks % 2:
            with torch.no_grad():
                model(seed + 1000, **inputs)
        own, logits = model(seed, **inputs)
        if draw.reference:
            with torch.no_grad():
                reference = model(seed + 2000, **inputs)[0]
            own = own + reference
        if draw.logits == "changed":
            logits[1:].view(-1).mul_(0.5)
            return own + logits.square().mean()
        if draw.logits == "read by some" and seed % 3 == 1:
            return own + (logits[mask] if draw.padded else logits).square().mean()
        return own

    return loss


def batch(seed):
    return {"seed": torch.tensor(seed), "labels": torch.tensor([seed % WIDTH, -100, 0])}


def swap_and_restore(model, weight):
    kept, weight.data = weight.data, torch.zeros_like(weight)
    weight.data = kept * 0.5


def add_to_data(model, weight):
    weight.data += 0.1


def write_into_state_dict(model, weight):
    model.state_dict()["blocks.1.text.weight"].mul_(0.5)


WRITES = {
    "copy": lambda model, weight: weight.copy_(torch.full(weight.shape, 0.2)),
    "data": add_to_data,
    "init": lambda model, weight: nn.init.constant_(weight, 0.1),
    "slice": lambda model, weight: weight.data.view(-1)[1:4].zero_(),
    "item": lambda model, weight: weight.__setitem__(-1, 0.3),
    "foreach": lambda model, weight: torch._foreach_mul_(list(model.head.parameters()), 0.9),
    "by its norm": lambda model, weight: weight.div_(weight.norm() + 1),
    "swap": swap_and_restore,
    "state dict": write_into_state_dict,
    "load": lambda model, weight: model.load_state_dict(
        {name: value * 0.9 for name, value in model.state_dict().items()}
    ),
}


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


class Trained:
    """What the optimizers take for a model."""

    def __init__(self, model):
        self.parameters = lambda: trained(model)


OPTIMIZERS = {
    "sgd": lambda model: [torch.optim.SGD(model.parameters(), lr=0.1)],
    "adamw": lambda model: [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2)],
    **{name: toy_optimizers.ALONE[name] for name in ("trust ratio", "one distance", "lookahead")},
    "adafactor": lambda model: [torch.optim.Adafactor(model.parameters(), eps=(1e-4, 1e-3))],
    "schedule-free": toy_optimizers.ALONE["schedule-free"],
}
EDITS = {
    "scale": lambda weight: weight.grad.mul_(0.5),
    "mask": lambda weight: weight.grad.__setitem__(0, 0.0),
    "by its norm": lambda weight: weight.grad.div_(weight.grad.norm() + 1),
    "assign": lambda weight: setattr(weight, "grad", weight.grad.tanh() + 0.1),
    "drop": lambda weight: setattr(weight, "grad", None),
}


def halve_the_rate(optimizer, *_):
    optimizer.param_groups[0]["lr"] *= 0.5


@torch.no_grad()
def shrink_a_weight(optimizer, *_):
    optimizer.param_groups[0]["params"][-1].mul_(0.9)


HOOKS = {
    "rate before": lambda optimizer: optimizer.register_step_pre_hook(halve_the_rate),
    "weight after": lambda optimizer: optimizer.register_step_post_hook(shrink_a_weight),
}
USES_OF_GROUPS = {
    "rate": halve_the_rate,
    "weight": shrink_a_weight,
    "gradients": lambda optimizer: [
        weight.grad.mul_(0.7)
        for weight in optimizer.param_groups[0]["params"][::2]
        if weight.grad is not None
    ],
}


def optimizer_for(draw):
    def build(model):
        [optimizer] = OPTIMIZERS[draw.optimizer](Trained(model))
        if draw.hook and hasattr(optimizer, "_optimizer_step_pre_hooks"):
            HOOKS[draw.hook](optimizer)
        vars(model)["optimizer"] = optimizer
        return optimizer

    return build


def before_the_step(draw):
    """Edits and clips the gradients. Returns whether to take the step."""

    def change(model, step):
        if draw.groups:
            USES_OF_GROUPS[draw.groups](model.optimizer)
        if draw.edit and model.blocks[2].image.weight.grad is not None:
            EDITS[draw.edit](model.blocks[2].image.weight)
        if draw.clipping == "norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        elif draw.clipping == "value":
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        return not (draw.skips and step == 1)

    return change


@dataclasses.dataclass
class Draw:
    stage: int
    threshold: int
    reuse: int
    bucket: int
    accumulation: int
    offload: bool
    output: str
    call: str
    shared: str
    frozen: list
    optional: bool
    checkpointed: bool
    write: str
    written: str
    writers: str
    compiled: bool
    budget: bool
    inner_checkpoint: str
    outer_checkpoint: bool
    effect: str
    evaluates: bool
    logits: str
    optimizer: str
    clipping: str
    edit: str
    skips: bool
    samples: str
    breaks: bool
    reference: bool
    hook: str
    groups: str
    cpu_collectives: bool
    padded: bool

    @property
    def releases(self):
        return self.stage == 3 and not (self.threshold or self.reuse or self.budget)


def draw(seed):
    choose = random.Random(seed)
    options = {
        "stage": [1, 2, 3, 3, 3],
        "threshold": [0, WIDTH, 10_000],
        "reuse": [0, 10**9],
        "bucket": [40, 10_000],
        "accumulation": [1, 2],
        # Without it, a CPU's fp32 optimizer works on the shards themselves and needs no copy.
        "offload": [False, True],
        "output": ["tensor", "tuple", "record", "object", "dict", "list"],
        "call": ["plain", "keywords", "forward"],
        "shared": ["", "ends", "blocks"],
        "frozen": [[], ["first"], ["blocks.1"], ["blocks.0.image", "head"]],
        "optional": [False, True],
        "checkpointed": [False, False, True],
        "write": list(WRITES),
        "written": ["first.weight", "blocks.1.text.weight", "blocks.2.norm.bias"],
        "writers": ["all", "all", "rank 0"],
        "compiled": [False, False, True],
        "budget": [False, True],
        "inner_checkpoint": ["", "", "always", "on long routes"],
        "outer_checkpoint": [False, False, False, True],
        "effect": ["", "", "", "saved buffer", "buffer", "new buffer"],
        "evaluates": [False, False, True],
        "logits": ["", "", "read by some", "changed"],
        "optimizer": ["sgd"] * 5 + list(OPTIMIZERS),
        "clipping": ["", "", "config", "norm", "value"],
        "edit": ["", "", "", *EDITS],
        "skips": [False, False, True],
        "samples": ["", "", "on all ranks", "on rank 0"],
        "breaks": [False, False, True],
        "reference": [False, True],
        "hook": ["", "", *HOOKS],
        "groups": ["", "", *USES_OF_GROUPS],
        "cpu_collectives": [False, True],
        "padded": [False, True],
    }
    found = Draw(**{name: choose.choice(values) for name, values in options.items()})
    # Below stage 3 a lone write reaches the others at the step, after they have used the old value.
    return dataclasses.replace(found, writers=found.writers if found.stage == 3 else "all")

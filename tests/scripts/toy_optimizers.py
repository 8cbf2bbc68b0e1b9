"""Small optimizers with the habits of published ones."""

from collections import defaultdict

import torch


class TrustRatio(torch.optim.Optimizer):
    """As LAMB: each weight's step is scaled by its own norm."""

    def __init__(self, weights, lr=0.05):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in (w for w in group["params"] if w.grad is not None):
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 0.5)
                rate = group["lr"] / group["count"] * weight.norm() / (mean.norm() + 0.01)
                weight.data = weight - rate * mean


class LowRank(torch.optim.Optimizer):
    """As GaLore: its state is no tensor, and it knows its weights by identity."""

    class Projector:
        def __init__(self, gradient):
            self.basis = torch.linalg.svd(gradient).U[:, :2]

    def __init__(self, weights, lr=0.1):
        super().__init__(weights, {"lr": lr})
        self.is_matrix = {w: w.dim() == 2 for group in self.param_groups for w in group["params"]}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (w for w in group["params"] if w.grad is not None):
                update, state = weight.grad, self.state[weight]
                if self.is_matrix[weight]:
                    basis = state.setdefault("projector", self.Projector(update)).basis
                    update = basis @ basis.T @ update
                weight.data.sub_(update, alpha=group["lr"])


class OneDistance(torch.optim.Optimizer):
    """As Prodigy: one number, from all weights, sets the rate of each."""

    def __init__(self, weights, lr=0.1):
        super().__init__(weights, {"lr": lr, "distance": 1.0})

    @torch.no_grad()
    def step(self):
        weights = [w for group in self.param_groups for w in group["params"] if w.grad is not None]
        first = self.param_groups[0]
        first["distance"] += float(sum(weight.grad.abs().sum() for weight in weights)) / 100
        for weight in weights:
            weight.sub_(weight.grad, alpha=first["lr"] / first["distance"])


class ScheduleFree(torch.optim.Optimizer):
    """It trains at a point between its iterate and their mean, and evaluates at the mean."""

    def __init__(self, weights, lr=0.1):
        super().__init__(weights, {"lr": lr, "count": 0, "trains": True})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in (w for w in group["params"] if w.grad is not None):
                iterate = self.state[weight].setdefault("iterate", weight.clone())
                weight.lerp_(iterate, 1 / group["count"])
                weight.sub_(weight.grad, alpha=group["lr"] * (0.1 + 0.9 / group["count"]))
                iterate.sub_(weight.grad, alpha=group["lr"])

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _move(self, trains, share):
        for group in (g for g in self.param_groups if g["trains"] != trains):
            group["trains"] = trains
            for weight in (w for w in group["params"] if "iterate" in self.state[w]):
                weight.lerp_(self.state[weight]["iterate"], share)


class Lookahead(torch.optim.Optimizer):
    """It wraps another optimizer, shares its groups, and counts in an attribute."""

    def __init__(self, inner):
        self.inner, self.count, self.param_groups = inner, 0, inner.param_groups
        self.defaults, self.state = inner.defaults, defaultdict(dict)
        for weight in (w for group in self.param_groups for w in group["params"]):
            self.state[weight]["slow"] = weight.detach().clone()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for weight, state in self.state.items() if self.count % 2 == 0 else ():
            if weight.grad is not None:
                state["slow"] = state["slow"].to(weight.device).lerp_(weight, 0.5)
                weight.copy_(state["slow"])

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


class OneLine(torch.optim.Optimizer):
    def __init__(self, weights, line):
        super().__init__(weights, {"line": line})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            names = {"p": weight, "g": weight.grad / 9, "s": self.state[weight]}
            exec(self.defaults["line"], {"torch": torch}, names)


HABITS = [
    "p.data = p.data - g",
    "p.data = p.data - g.sum(0).expand_as(g).clone()",
    "old = s.get('old', 0); s['old'] = p.data; p.data = p.data - g + old / 99",
    "p -= g; assert p.grad is not None",
    "p[1:, 2].sub_(g[:-1, 0])",
    "v = p.T; p.sub_(g); v.mul_(0.9)",
    "p[g > 0] *= 0.9",
    "torch.sub(p, g, out=p)",
    "p.sub_(g * g.std() + g.abs().max() * g.mean() + g.norm(1) * g.flatten().dot(g.flatten()))",
    "torch._foreach_sub_([p], torch._foreach_mul([g], torch._foreach_norm([g])))",
]


def groups(model):
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    vectors = [weight for weight in model.parameters() if weight.dim() != 2]
    return [{"params": matrices}, {"params": vectors, "lr": 0.03}]


def muon_and_adamw(model):
    matrices, vectors = (group["params"] for group in groups(model))
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(vectors, lr=0.01, eps=1e-3)]


ALONE = {
    "adafactor": lambda model: [torch.optim.Adafactor(groups(model), lr=0.01)],
    "trust ratio": lambda model: [TrustRatio(groups(model))],
    "lookahead": lambda model: [Lookahead(torch.optim.AdamW(groups(model), 0.01, eps=1e-3))],
    "low rank": lambda model: [LowRank(groups(model))],
    "one distance": lambda model: [OneDistance(groups(model))],
    "schedule-free": lambda model: [ScheduleFree(groups(model))],
}

"""A small training with dropout, and a save at its end."""

import torch
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator()
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)) for _ in range(2)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
print("the script's own output")
torch.save({}, "early.pt")
try:
    for _ in range(100):
        x = torch.ones(4, 8, device=accelerator.device, requires_grad=True)
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
finally:
    torch.save(model.state_dict(), "final.pt")

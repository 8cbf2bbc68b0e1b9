"""One forward of a compiled model, which Inductor makes a kernel for."""

import torch
from harness import engine_for
from models import Flat, vectors

model, batch = Flat(), vectors(0)
with torch.no_grad():
    torch.testing.assert_close(model(**batch), engine_for(model)(**batch), rtol=0, atol=1e-5)

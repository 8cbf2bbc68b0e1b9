"""Build, load, train and save each architecture that transformers' Auto classes offer."""

import copy
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

from ..forks import Result
from . import parity, tiny

# An architecture is tried with the first of these heads that it has.
HEADS = (
    *("FOR_CAUSAL_LM", "FOR_SEQ_TO_SEQ_CAUSAL_LM", "FOR_IMAGE_TEXT_TO_TEXT", "FOR_MASKED_LM"),
    *("FOR_SPEECH_SEQ_2_SEQ", "FOR_CTC", "FOR_IMAGE_CLASSIFICATION", "FOR_OBJECT_DETECTION"),
)
# So many configs are tried for one that a batch is found for.
MOST_MODELS = 3


def cases() -> dict[str, str]:
    """The name of a model class for each model type."""
    get_checkpoint_conversion_mapping("bert")  # it builds a table, which all forks then have
    preferred = [f"MODEL_{head}_MAPPING_NAMES" for head in HEADS] + ["MODEL_MAPPING_NAMES"]
    others = [name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")]
    found: dict[str, str] = {}
    for mapping in [*preferred, *(name for name in others if name.startswith("MODEL_"))]:
        for kind, names in getattr(modeling_auto, mapping, {}).items():
            found.setdefault(kind, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def _built(model_class: Any, config: Any, seed: int) -> Any:
    transformers.set_seed(seed)
    return model_class._from_config(copy.deepcopy(config), dtype=torch.float32)


def loaded(model_class: Any) -> Any:
    transformers.set_seed(0)
    return model_class.from_pretrained(parity.own_folder("start"), dtype=torch.float32)


def in_plain_torch(model_class: Any) -> tuple[Any, Any]:
    """A config that plain torch builds, saves and loads, and a batch that it trains on, if any."""
    without_a_batch, built = None, []
    for config in tiny.configs(model_class.config_class):
        try:
            with torch.device("meta"):
                count = _built(model_class, config, 0).num_parameters()
            assert 0 < count <= tiny.MOST_WEIGHTS, f"{count:,} weights"
            if count in built or len(built) == MOST_MODELS:
                continue
            built.append(count)
            _built(model_class, config, 0).save_pretrained(parity.own_folder("start"))
            model = loaded(model_class).train()
        except Exception as error:
            print(f"No such model: {error!r}")
            continue
        without_a_batch = without_a_batch or config
        for batch in tiny.batches(model):
            try:
                parity.loss_of(model, batch).backward()
                assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())
            except Exception as error:
                print(f"No such batch: {list(batch)}: {error!r}"[:300])
            else:
                return config, batch
    if without_a_batch:
        _built(model_class, without_a_batch, 0).save_pretrained(parity.own_folder("start"))
    return without_a_batch, None


def _require_the_same_kind_of_start(built: Any, first: Any, second: Any) -> None:
    """What two seeds give alike must be equal, and what is drawn must have the same spread."""
    fixed = [name for name in first if torch.equal(first[name], second[name])]
    assert built.keys() == first.keys(), "built: other names"
    for name, value in first.items():
        if name in fixed:
            assert torch.allclose(built[name], value), f"built: {name} differs"
        elif value.numel() >= 256 and 0.8 < second[name].float().std() / value.float().std() < 1.25:
            ratio = float(built[name].float().std() / value.float().std())
            assert 0.5 < ratio < 2, f"built: {name} has {ratio:.2g} times the spread"


def check(class_name: str) -> Result:
    try:
        model_class = getattr(transformers, class_name)
        config, batch = in_plain_torch(model_class)
    except Exception as error:
        return Result("skipped", f"plain torch: {error!r}"[:200])
    if config is None:
        return Result("skipped", "no tiny model")
    starts = [parity.copy_of(_built(model_class, config, seed)) for seed in (0, 1)]
    plain = loaded(model_class)
    # A plain load makes even a fixed table of positions trainable, and a sharded one does not.
    with torch.device("meta"):
        declared = dict(_built(model_class, config, 0).named_parameters())
    for name, weight in plain.named_parameters():
        weight.requires_grad &= declared.get(name, weight).requires_grad
    before = parity.copy_of(plain)
    if batch:
        parity.train(plain, batch)
    plain.save_pretrained(parity.own_folder("plain"))
    update = parity.size_of_update(parity.copy_of(plain), before)

    accelerator = Accelerator()
    _require_the_same_kind_of_start(parity.copy_of(_built(model_class, config, 0)), *starts)
    model = loaded(model_class)
    assert any(hasattr(weight, "ds_id") for weight in model.parameters()), "it is not sharded"
    parity.require_equal("loaded", parity.copy_of(model), before)
    if batch:
        parity.train(model, batch, accelerator)
        parity.require_equal("trained", parity.copy_of(model), parity.copy_of(plain), update)
    model.save_pretrained("sharded")
    accelerator.wait_for_everyone()
    expected = parity.read(parity.own_folder("plain"))
    parity.require_equal("saved", parity.read("sharded"), expected, update)
    return Result("passed", "" if batch else "without a step")

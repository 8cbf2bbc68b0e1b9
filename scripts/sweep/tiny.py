"""A tiny config and a batch for any architecture, from the names of its fields and arguments."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

MOST_WEIGHTS = 16_000_000
ROWS, TOKENS, IMAGE, VOCABULARY = 2, 8, 32, 128
WIDTHS = r".*(hidden|embed|d_model|n_embd|emb_dim|width|projection).*|(.*_)?(dims?|features)"
# By topic: for the fields whose whole name matches, the most that they may be. The first counts.
SIZES = {
    "vocabulary": {r".*(vocab_size|codebook_size).*": VOCABULARY},
    "depth": {r"(.*_)?(n_|num_)(.*_)?(layers?|blocks)|(en|de)coder_layers|(.*_)?depths?|layers": 2},
    "heads": {
        r"mamba_(n|num)_heads": 4,
        r"(.*_)?(n_?|num_)(.*_)?heads?(_kv)?|.*attention_heads|heads": 2,
        r"(.*_)?(experts_per_tok(en)?|top_?k|moe_k)": 2,
        r"(.*_)?(n|num)_(.*_)?experts": 4,
        r"(n|topk)_groups?|mamba_n_groups|first_k_dense_replace": 1,
        r".*(intermediate|ffn|d_ff|d_inner|n_inner|dff|mlp_dim|feed_?forward|expert_dim).*": 64,
    },
    "narrow": {
        r"(qk_)?(rope|nope)_head_dim|rotary_dim": 8,
        r"(.*_)?(head_dim|head_size|d_head|d_kv|kv_channels|lora_rank|state_size|d_state)": 16,
        WIDTHS: 32,
    },
    # Where a head's size is fixed, as by the sections of a rotary embedding.
    "wide": {WIDTHS: 256},
    "channels": {r".*channels.*": 32},
    "image": {r"(.*_)?(image|img)_size": IMAGE, r"(.*_)?patch_size": 8},
}
# Fields that the patterns would take for sizes.
KEPT = re.compile(r".*(position|_act|_id|_index|indices|out_features|_ratio|_multiplier|stride).*")
RANDOM = re.compile(r".*(dropout|pdrop|layerdrop|drop_path|drop_rate|jitter|mask_.*_prob).*")
TOKEN_IDS = re.compile(r".*token_(id|index)")
# The topics that each attempt leaves alone.
ATTEMPTS = (
    *((), ("narrow",), ("channels", "image"), ("vocabulary",), ("depth",)),
    ("narrow", "vocabulary", "channels", "image"),
    ("narrow", "wide", "heads", "channels", "image"),
    tuple(SIZES),
)


def configs(kind: Any) -> Iterator[Any]:
    """Smaller and smaller changes to the default config. The first that works is taken."""
    for kept in ATTEMPTS:
        patterns = [pair for topic in SIZES if topic not in kept for pair in SIZES[topic].items()]
        for rebuilds in True, False:
            try:
                yield _shrunk(kind(), patterns, rebuilds)
            except Exception as error:  # a config checks itself in any way that it likes
                print(f"No such config: {error!r}")


def _shrunk(config: Any, patterns: list[tuple[str, int]], rebuilds: bool) -> Any:
    """With `rebuilds`, the config's constructor derives the other fields anew."""
    changes, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, patterns, rebuilds)
        elif RANDOM.fullmatch(name) and isinstance(value, float):
            changes[name] = 0.0
        elif TOKEN_IDS.fullmatch(name) and type(value) is int:
            is_outside = _limit("vocab_size", patterns) and value >= VOCABULARY
            changes[name] = VOCABULARY - 1 - len(changes) % 8 if is_outside else value
        elif _limit("num_layers", patterns) and _is_by_layer(name, value, layers):
            kinds = list(dict.fromkeys(map(str, value)))
            changes[name] = [next(v for v in value if str(v) == k) for k in (kinds[0], kinds[-1])]
        elif not KEPT.fullmatch(name):
            limit = _limit(name, patterns)
            if limit and (smaller := _at_most(value, limit)) != value:
                changes[name] = smaller
    if rebuilds:
        fields = inspect.signature(type(config).__init__).parameters
        return type(config)(**{name: value for name, value in changes.items() if name in fields})
    vars(config).update(changes)
    return config


def _limit(name: str, patterns: list[tuple[str, int]]) -> int | None:
    return next((limit for pattern, limit in patterns if re.fullmatch(pattern, name)), None)


def _is_by_layer(name: str, value: Any, layers: Any) -> bool:
    is_as_long = isinstance(value, list) and value and len(value) == layers
    return bool(is_as_long) and (type(value[0]) is not int or "layer" in name)


def _at_most(value: Any, limit: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_at_most(item, limit) for item in value)
    return min(value, limit) if type(value) is int else value


def batches(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    """The model's main input alone, and then with more and more of its other inputs."""
    generator, config = torch.Generator().manual_seed(0), model.config
    vision = getattr(config, "vision_config", None) or config
    audio = getattr(config, "audio_config", None) or config
    size = getattr(vision, "image_size", None) or 2 * IMAGE
    image = (
        getattr(vision, "num_channels", 3),
        *(size if isinstance(size, list | tuple) else [size] * 2),
    )
    bins = getattr(audio, "num_mel_bins", None) or getattr(audio, "input_feat_per_channel", 80)
    frames = 2 * getattr(audio, "max_source_positions", 32)
    context = getattr(config, "context_length", None) or 64

    def numbers(*shape: int) -> torch.Tensor:
        return torch.randn(ROWS, *shape, generator=generator)

    ids = torch.randint(5, VOCABULARY - 16, (ROWS, TOKENS), generator=generator)
    choices = {
        "input_ids": lambda: [ids],
        "decoder_input_ids": lambda: [ids],
        "pixel_values": lambda: [
            numbers(*image),
            numbers(getattr(vision, "num_frames", 2), *image),
        ],
        "input_values": lambda: [numbers(4000), numbers(1, 4000), numbers(1024, bins)],
        "input_features": lambda: [numbers(64, bins), numbers(bins, frames), numbers(64, 160)],
        "past_values": lambda: [numbers(context, 1), numbers(context)],
        "attention_mask": lambda: [torch.ones_like(ids)],
        "bbox": lambda: [ids.new_zeros(ROWS, TOKENS, 4)],
    }
    names = [name for name in choices if name in inspect.signature(model.forward).parameters]
    names.sort(key=lambda name: name != model.main_input_name)
    for count in range(1, min(len(names), 3) + 1):
        for chosen in itertools.combinations(names, count):
            for values in itertools.product(*(choices[name]() for name in chosen)):
                yield dict(zip(chosen, values, strict=True))

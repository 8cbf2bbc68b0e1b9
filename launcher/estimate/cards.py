"""Common GPUs. The memory is what CUDA reports, and the speeds are the makers' dense peaks."""

import re
import subprocess
from dataclasses import dataclass, replace

from ..config.schema import size_in_bytes
from ..errors import Refusal

GIB = 2**30
# GB/s. Cards in slots have NVLink at most in pairs.
PCIE = 20
# What nvidia-smi counts, and CUDA cannot have.
DRIVER_GIB = 0.5


@dataclass(frozen=True)
class Card:
    name: str
    gib: float
    half_teraflops: float
    fp32_teraflops: float
    # The bus bandwidth of a collective within a node, over NVLink or PCIe, in GB/s.
    link: float = PCIE
    has_bf16: bool = True

    @property
    def bytes(self) -> int:
        return int(self.gib * GIB)


CARDS = {
    "b200": Card("B200", 178.3, 2250, 75, 700),
    "h200": Card("H200", 139.8, 989, 67, 350),
    "h100": Card("H100 80GB", 79.1, 989, 67, 350),
    "h100-nvl": Card("H100 NVL", 93.1, 835, 60),
    "h100-pcie": Card("H100 PCIe", 79.1, 756, 51),
    "a100-80gb": Card("A100 80GB", 79.1, 312, 19.5, 230),
    "a100-40gb": Card("A100 40GB", 39.4, 312, 19.5, 230),
    "l40s": Card("L40S", 44.4, 362, 92),
    "a40": Card("A40", 44.3, 150, 37),
    "a6000": Card("RTX A6000", 47.4, 155, 39),
    "a10": Card("A10", 22.0, 125, 31),
    "a10g": Card("A10G", 22.0, 70, 31),
    "l4": Card("L4", 22.0, 121, 30),
    "v100-32gb": Card("V100 32GB", 31.7, 125, 16, 120, has_bf16=False),
    "v100-16gb": Card("V100 16GB", 15.8, 125, 16, 120, has_bf16=False),
    "t4": Card("T4", 14.6, 65, 8, 10, has_bf16=False),
    "5090": Card("RTX 5090", 31.4, 210, 105),
    "4090": Card("RTX 4090", 23.5, 165, 83),
    "3090": Card("RTX 3090", 23.6, 71, 36),
}
ADVICE = f"Pass --gpu with its memory, as in 48GiB, or with one of {', '.join(CARDS)}."


def by_name(text: str) -> Card | None:
    """As users, Slurm and nvidia-smi spell it. Of a card with two sizes, the smaller."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=rtx)|(?<=100)(?=\d)", " ", text.lower()))
    sizes = {match[1] for word in words if (match := re.fullmatch(r"(\d\d)(?:gi?b?)?", word))}
    words += [f"{size}gb" for size in sizes]
    family = {key: card for key, card in CARDS.items() if key.partition("-")[0] in words}
    exact = [key for key in family if set(key.split("-")) <= set(words)]
    if exact:
        card = family[max(exact, key=len)]
        # A slice of a card, such as a100_3g.20gb, has less.
        is_whole = all(abs(int(size) - card.gib) < 4 for size in sizes)
        found = card if is_whole and not re.search(r"\dg\.\d", text) else None
    else:
        found = min(family.values(), key=lambda card: card.gib) if family and not sizes else None
    return (
        replace(found, link=min(found.link, PCIE))
        if found and {"pcie", "nvl"} & {*words}
        else found
    )


def named(text: str) -> Card:
    if card := by_name(text):
        return card
    try:
        size = size_in_bytes(text)
    except ValueError:
        raise Refusal(f"--gpu {text} is no card that we know. {ADVICE}") from None
    if not 2 * GIB < size < 2**12 * GIB:
        raise Refusal(f"--gpu {text} is {size:,} bytes. Give it a unit, as in 48GiB.")
    return of_size(size / GIB)


def of_size(gib: float) -> Card:
    return replace(CARDS["h100"], name=f"{gib:.3g} GiB, with an H100's speed", gib=gib)


def of_this_machine() -> list[Card]:
    """nvidia-smi asks the driver, and starts nothing on a GPU."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
        rows = (line.rpartition(",") for line in lines.splitlines())
        return [_as_reported(name, int(mib) / 1024) for name, _, mib in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def _as_reported(name: str, gib: float) -> Card:
    """The name gives the speed. A laptop's card, or a cut-down one, has less memory."""
    if (card := by_name(name)) is None:
        return replace(of_size(gib), link=PCIE)
    if card.gib <= gib < card.gib + 4:
        return card
    return replace(card, name=name.removeprefix("NVIDIA "), gib=gib - DRIVER_GIB)

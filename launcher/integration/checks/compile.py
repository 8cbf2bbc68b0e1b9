"""The compile settings against the installed torch, and DeepCompile against what it can do."""

from collections.abc import Iterator

from ...config.findings import Findings, nearest
from ...config.settings import Key, Settings, below, dotted, explicit

_BACKEND = ("dynamo", "backend")
_COMPILE = ("deepspeed", "compile")
_DEEPCOMPILE = (*_COMPILE, "deepcompile")
_ZERO = ("deepspeed", "zero_optimization")


def check_compile(settings: Settings, device: str | None, findings: Findings) -> None:
    backend = explicit(settings, _BACKEND)
    if backend not in (None, "no"):
        _check_backend(settings, findings)
    if backend == "inductor":
        _check_inductor_options(settings, findings)
    if explicit(settings, _DEEPCOMPILE) is True:
        for key, advice in _deepcompile_limits(settings, device):
            other = "" if key == _DEEPCOMPILE else f"conflicts with {dotted(key)} {settings[key]}. "
            findings.refuse(_DEEPCOMPILE, settings[_DEEPCOMPILE], other + advice)


def _check_backend(settings: Settings, findings: Findings) -> None:
    if settings[_BACKEND].value in ("inductor", "eager", "aot_eager"):
        return
    import torch

    if settings[_BACKEND].value not in torch.compiler.list_backends(exclude_tags=()):
        advice = (
            f"torch {torch.__version__} has no such backend, and no installed package adds it. "
            "Install its package, or use inductor."
        )
        findings.refuse(_BACKEND, settings[_BACKEND], advice)


def _check_inductor_options(settings: Settings, findings: Findings) -> None:
    options = {k: s for k, s in below(settings, "dynamo", "options").items() if len(k) > 2}
    if not options:
        return
    import torch._inductor

    known = torch._inductor.list_options()
    for key, setting in options.items():
        name = key[2].replace("-", "_")
        if name not in known:
            whole = ".".join(key[2:])
            match = nearest(whole, known, cutoff=0.7)
            advice = f"Did you mean {match}?" if match else "See torch._inductor.list_options()."
            if match == whole:
                advice = f"Write it as one key: `{whole}: ...`."
            findings.refuse(key, setting, f"Inductor has no such option. {advice}")
        elif len(key) == 3:
            try:
                torch._TorchCompileInductorWrapper(None, {name: setting.value}, None)
            except RuntimeError as error:
                findings.refuse(key, setting, f"{str(error).splitlines()[0]}.")


def _deepcompile_limits(settings: Settings, device: str | None) -> Iterator[tuple[Key, str]]:
    def on(*key: str) -> bool:
        return explicit(settings, key) is True

    if device not in (None, "cuda"):
        yield (
            _DEEPCOMPILE,
            f"DeepCompile needs CUDA, and this job runs on {device}. Use a CUDA node, or "
            "--set deepspeed.compile.deepcompile=false.",
        )
    backend = explicit(settings, _BACKEND)
    if backend not in (None, "no", "inductor", "eager"):
        yield _BACKEND, "DeepCompile takes inductor or eager."
    passes = explicit(settings, (*_COMPILE, "passes")) or []
    if explicit(settings, (*_ZERO, "stage")) == 0 and not {"autosp", "autotp"} & set(passes):
        yield (*_ZERO, "stage"), "DeepCompile needs ZeRO stage 1, 2 or 3."
    if "autotp" in passes and len(set(passes)) > 1:
        yield (*_COMPILE, "passes"), "The autotp pass runs only on its own."
    if on("compiled_autograd"):
        yield ("compiled_autograd",), "DeepCompile compiles the backward itself: remove one."
    if on("dynamo", "use_regional_compilation"):
        yield ("dynamo", "use_regional_compilation"), "DeepCompile takes the whole model: unset it."
    if on(*_COMPILE, "autoep_non_moe"):
        yield (*_COMPILE, "autoep_non_moe"), "Remove one."
    if explicit(settings, ("deepspeed", "managed_gradient_accumulation")) is False:
        yield ("deepspeed", "managed_gradient_accumulation"), "Remove one."
    targets = ("offload_parameters", "offload_opt_states", "offload_activation")
    offloads = [name for name in targets if on(*_COMPILE, name)]
    for name in offloads[1:]:
        yield (*_COMPILE, name), f"DeepCompile offloads one thing, and {offloads[0]} is on too."
    offload = (*_ZERO, "offload_optimizer", "device")
    if on(*_COMPILE, "offload_opt_states") and explicit(settings, offload) in ("cpu", "nvme"):
        yield offload, "compile.offload_opt_states offloads the same state: remove one."

"""Where torch keeps compiled code between runs."""

import os
from pathlib import Path

from ...config.plan import Plan
from .. import ranks

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def folder_for(plan: Plan) -> Path:
    """torch's own default is in the temp folder, which clusters empty after each job."""
    setting = plan.settings.get(("compile_cache",))
    wanted = plan.config.compile_cache
    if os.environ.get(VARIABLE) and not (setting and setting.forced):
        wanted = os.environ[VARIABLE]
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(wanted or f"{home}/mylaunch/inductor")))


def choose_folder(plan: Plan) -> None:
    folder = folder_for(plan)
    if plan.config.compile_cache and os.environ.get(VARIABLE):
        ranks.tell(f"compile_cache and {VARIABLE} are both set; the compile cache is in {folder}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        writable = os.access(folder, os.W_OK)
    except OSError:
        writable = False
    if writable:
        os.environ[VARIABLE] = str(folder)
        return
    os.environ.pop(VARIABLE, None)
    ranks.warn(
        f"The compile cache {folder} cannot be written, so torch's temporary one is used. "
        "Set compile_cache to a folder of yours."
    )

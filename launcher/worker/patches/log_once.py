"""transformers' `warning_once` breaks a block's graph in every call, though it logs in one.

The flash path has such a line for fp32 inputs. Here it is logged while the block is traced.
Source: `LoggingLoggerVariable` in torch/_dynamo/variables/misc.py (torch 2.13).
"""

from typing import Any

from .seam import wraps

ONCE = ("warning_once", "info_once")


@wraps("torch._dynamo.variables.misc", "LoggingLoggerVariable.call_method", "name", optional=True)
def log_now(original: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    from torch._dynamo.variables import ConstantVariable

    if name not in ONCE or kwargs or not all(arg.is_python_constant() for arg in args):
        return original(logger, tx, name, args, kwargs)
    getattr(logger.value, name)(*(arg.as_python_constant() for arg in args))
    return ConstantVariable.create(None)

"""mylaunch: DeepSpeed ZeRO and torch.compile from one config, for unchanged scripts."""

__version__ = "0.1.0"

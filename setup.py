import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "launcher/__init__.py").read_text())[0]

setup(
    name="mylaunch",
    version=VERSION,
    description="A thin launcher that makes DeepSpeed ZeRO and torch.compile work together",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["launcher", "launcher.*"]),
    package_data={
        "launcher": ["py.typed", "child_site/*.py", "standin/site/*.py", "standin/csrc/*"]
    },
    # Not an entry point: that would import a user's own `launcher` from PYTHONPATH.
    scripts=["scripts/mylaunch"],
    install_requires=[
        "torch>=2.11,<2.17",
        "deepspeed>=0.20.2,<0.21",
        "accelerate>=1.11,<2",
        "transformers>=5.6,<6",
        "filelock>=3.12",
        "hjson>=3.1",
        "huggingface-hub>=1",
        "numpy>=1.24",
        "packaging>=23",
        "psutil>=7.2",
        "pydantic>=2.7,<3",
        "pyyaml>=6",
        "safetensors>=0.4.3",
        "wrapt>=1.16",
    ],
    extras_require={
        "plot": ["matplotlib>=3.8"],
        "dev": [
            "bitsandbytes",
            "build",
            "hypothesis",
            "matplotlib>=3.8",
            "mypy",
            "optuna",
            "parameterized",
            "peft",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "trl",
            "types-psutil",
            "types-PyYAML",
        ],
    },
)

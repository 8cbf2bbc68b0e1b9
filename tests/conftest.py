import gc

pytest_plugins = ["tests.on_ranks"]
gc.set_threshold(300_000, 50, 50)  # see site/sitecustomize.py

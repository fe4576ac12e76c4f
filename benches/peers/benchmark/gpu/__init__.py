"""The cases, workers and report of the `gpu` part, which `parts/gpu.py` runs."""

"""What the `gpu` part is made of. `parts/gpu.py` runs it."""

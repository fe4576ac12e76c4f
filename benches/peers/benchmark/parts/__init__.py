"""The parts of a run. Each `run` measures, and adds its findings to the report."""

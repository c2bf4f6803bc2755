"""TensorFlowOnSpark's interface on tfos-app's engine.

A program changes `from tensorflowonspark import ...` to `from tfos_app.compat import ...`, or
runs as it is under `tfos submit --compat`. The modules in `__all__` are public.
"""

__all__ = ["TFCluster", "TFNode", "TFParallel", "compat", "dfutil", "gpu_info", "pipeline", "util"]

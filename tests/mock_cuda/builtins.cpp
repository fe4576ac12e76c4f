// An empty libnvrtc-builtins. The mock NVRTC only checks that this file is beside it.

// libnvrtc-builtins, which NVRTC only needs to find beside itself.

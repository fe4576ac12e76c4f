# Sourced by `run`: makes the machine's drivers reachable, and finds the devices to use.

# The selectors, such as cuda:0, of the devices that opened.
devices=()

describe_machine() {
    heading "wgtensor $(<"$here/commit") on $(uname -srm), with $(nproc) cores, at $(date -u +'%F %T UTC')"
    if command -v nvidia-smi >/dev/null; then
        is_shown=1 limited $((SECONDS + 10)) "$work/log" nvidia-smi --format=csv \
            --query-gpu=index,name,driver_version,memory.total,memory.used,clocks.max.sm,power.limit
    fi
}

prepare_environment() {
    # Kernels are compiled afresh and kept only for this run, and nothing is left in the user's cache.
    export WGTENSOR_CACHE_DIR="$work/cache" XDG_CACHE_HOME="$work/cache" CUDA_CACHE_PATH="$work/cache"
    export TMPDIR="$work" NODEVICE_SELECT=1
    mkdir "$work/cache"
    unset WGTENSOR_DEVICE WGTENSOR_REQUIRE_GPU WGTENSOR_TEST_FULL
    supply_missing_libraries
    # The library looks for NVRTC and cuBLAS in each Python on PATH, and `python3` may be only a script that starts one.
    local python
    if python=$(timeout 10 python3 -c 'import sys; print(sys.executable)' 2>/dev/null); then
        PATH="$PATH:$(dirname "$python")"
    fi
    find_nvidias_vulkan_driver
}

# Puts those of the archive's libraries that the machine lacks on the library path.
supply_missing_libraries() {
    local library supplied=()
    mkdir "$work/lib"
    for library in "$here"/lib/*; do
        # The dynamic loader prints an error if it cannot find a library that LD_PRELOAD names.
        if [ -n "$(LD_PRELOAD=${library##*/} env true 2>&1)" ]; then
            ln -s "$library" "$work/lib"
            supplied+=("${library##*/}")
        fi
    done
    if [ ${#supplied[@]} -gt 0 ]; then
        export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$work/lib"
        say "The archive supplies what the machine lacks: ${supplied[*]}"
    fi
}

# Some container hosts mount NVIDIA's driver under /usr/local/nvidia, where Vulkan's loader does not look.
find_nvidias_vulkan_driver() {
    local mount=/usr/local/nvidia/share
    local manifest="$mount/vulkan/icd.d/nvidia_icd.json"
    [ -f "$manifest" ] && [ -z "${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}" ] || return 0
    limited $((SECONDS + 20)) "$work/log" "$bin/wgtensor" devices
    if ! grep -q 'vulkan:.*NVIDIA' "$work/log"; then
        export VK_DRIVER_FILES="$manifest" __EGL_VENDOR_LIBRARY_FILENAMES="$mount/glvnd/egl_vendor.d/10_nvidia.json"
        say "Vulkan's driver is taken from $manifest"
    fi
}

# json_field NAME FILE: the first string with that key, in JSON that has one key on each line.
json_field() { sed -n "s/^ *\"$1\": \"\(.*\)\",\{0,1\}$/\1/p" "$2" | head -n 1; }

# open_devices [SELECTOR]...: fills `devices`. Each is tried in a process of its own, since a driver may crash.
open_devices() {
    local selector found kind status if_absent log="$work/log" tried=("$@")
    [ $# -gt 0 ] || tried=(cuda:0 vulkan:0)
    for selector in "${tried[@]}"; do
        # Only on a machine with no NVIDIA driver is it right that the default `cuda:0` is absent.
        if_absent=FAILED
        if [ $# = 0 ] && [ "$selector" = cuda:0 ] && [ ! -e /dev/nvidiactl ]; then if_absent="left out"; fi
        limited "$(share "$end" 8)" "$log" "$bin/wgtensor" check --device "$selector" --filter arange --json
        status=$?
        found=$(json_field selector "$log")
        if [ -z "$found" ]; then
            say "$(<"$log")"
            row open "$selector" - "$if_absent" "it $(ending $status): $(head -n 1 "$log" | cut -c 1-160)"
        elif [[ $found != cuda:* && $found != vulkan:* ]]; then
            row open "$selector" - FAILED "that is $found; name a CUDA or Vulkan device"
        elif [[ " ${devices[*]} " != *" $found "* ]]; then
            devices+=("$found")
            kind=$(json_field kind "$log")
            [ "$kind" != software ] || kind="a software adapter, so no time here is a GPU's"
            echo "$found is $(json_field name "$log") ($kind), with the driver $(json_field driver "$log")" |
                tee -a "$work/devices" "$out/report.txt"
        fi
    done
}

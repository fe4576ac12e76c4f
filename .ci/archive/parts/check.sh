# Sourced by `run`: the part `check`.

exit_test=abort::exiting_with_live_tensors_and_queued_work_does_not_crash

part_check() {
    local device left=${#devices[@]}
    # A software adapter is examined only if it counts as a GPU.
    note_from=^Selected reported check - doctor "$(share "$1" 4)" env WGTENSOR_ALLOW_SOFTWARE=1 "$bin/wgtensor" doctor
    for device in "${devices[@]}"; do
        reported check "$device" "every op" "$(share "$1" $left)" "$bin/wgtensor" check --device "$device"
        left=$((left - 1))
    done
    for device in "${devices[@]}"; do
        # Uploads are slow where a virtual machine maps the card's memory uncached. The doctor says where they are staged.
        if_late="left out" idle_timeout=30 note_from=upload reported check "$device" "upload speed" "$1" \
            "$bin/wgtensor" bench --device "$device" --filter transfer
        # NVIDIA's Vulkan driver is known to crash at exit if its device was never destroyed, and ours never is.
        if_late="left out" idle_timeout=30 reported check "$device" "exit, device open" "$1" \
            env "${test_variables[@]}" WGTENSOR_TEST_DEVICE="$device" "$bin/devices" --exact "$exit_test@${device%:*}"
    done
}

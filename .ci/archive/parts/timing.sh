# Sourced by `run`: the parts `compare` and `tune`. Each program gets a time budget, and ends by itself before its deadline.

part_compare() {
    if ! command -v python3 >/dev/null; then
        row compare - - "left out" "it needs python3, with PyTorch"
        return
    fi
    local list="${devices[*]}"
    # The archive's copy of the WebGPU plugin comes after any that the caller names.
    reported compare - "${list// /,}" "$1" env PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 \
        PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$here/python" \
        python3 "$here/peers/run.py" gpu --python python3 --worker "$bin/peers" --wgtensor "$bin/wgtensor" \
        --devices "${list// /,}" --budget "$(usable_seconds "$1")" --output "$out/compare"
    local right
    if right=$(right_models) && [[ " $right " == *" minilm "* && " $right " == *" resnet50 "* ]]; then
        row compare - "models from ONNX" passed "these agree with ONNX Runtime: $right"
    else
        row compare - "models from ONNX" "left out" "MiniLM and ResNet-50 were not both found right; see compare/results.md"
    fi
}

# Prints the names of the models whose results agreed with ONNX Runtime's on every device.
right_models() {
    [ -f "$out/compare/results.json" ] &&
        python3 -c 'import json, sys; print(*json.loads(sys.stdin.buffer.read())["right_models"])' <"$out/compare/results.json"
}

# The rows are stored in this run's own cache folder. The report has their cells, which can become the defaults.
part_tune() {
    local device deadline left=${#devices[@]}
    for device in "${devices[@]}"; do
        deadline=$(share "$1" $left)
        note_from='^Timed' reported tune "$device" "kernel table" "$deadline" \
            "$bin/wgtensor" tune --device "$device" --budget "$(usable_seconds "$deadline")"
        left=$((left - 1))
    done
}

# usable_seconds DEADLINE: the time until then, less a margin for ending.
usable_seconds() {
    local seconds=$(($1 - SECONDS - 5))
    echo $((seconds > 1 ? seconds : 1))
}

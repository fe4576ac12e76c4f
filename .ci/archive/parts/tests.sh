# Sourced by `run`: the part `tests`.
#
# The tests are cut into batches, each of which runs in a process of its own, one test at a time. So a crash or a hang
# is attributed to the test that was running, and the batch resumes after it. The batches of every suite and device are interleaved, so a
# short run samples them all.

# Under CI=true, a test that lacks its device or its data fails.
test_variables=(CI=true WGTENSOR_TEST_ROOT="$here/data" WGTENSOR_TEST_SCRATCH="$work" WGTENSOR_TEST_ONNX_NODE="$here/data/onnx-node")
# The number of tests in a batch, which is enough to repay the time that the driver takes to start.
declare -A batch_sizes=([ops]=16 [onnx]=100 [kernels]=8 [devices]=4)
# Each API's targets, the most important first.
declare -A targets=([cuda]="cuda cuda-graphs cuda-no-cublas cuda-untuned" [vulkan]="vulkan vulkan-portable")
# A test that takes more seconds than this counts as hung.
test_timeout=60
most_workers=8

part_tests() {
    local device worker workers
    mkdir -p "$work/batches" "$work/results"
    for device in "${devices[@]}"; do plan_batches "$device"; done | sort -n | cut -d ' ' -f 2- >"$work/queue"
    workers=$(($(nproc) < most_workers ? $(nproc) : most_workers))
    for ((worker = 0; worker < workers; worker++)); do run_batches "$1" & done
    for device in "${devices[@]}"; do
        [[ $device != cuda:* ]] || sanitize "$device" "$1"
    done
    wait
    for device in "${devices[@]}"; do count_results "$device"; done
    if [ -z "${WGTENSOR_MODELS:-}" ]; then
        row tests - real_models:: "left out" "they need published weights; name their folder in WGTENSOR_MODELS"
    fi
}

# listed SUITE DEVICE TARGET: the names of the suite's tests on that target.
listed() {
    local skipped=(--skip "$exit_test")
    [ -n "${WGTENSOR_MODELS:-}" ] || skipped+=(--skip real_models::)
    # A suite that cannot find its data lists one test in their place, which has no target and fails.
    env "${test_variables[@]}" WGTENSOR_TEST_DEVICE="$2" "$bin/$1" --list "${skipped[@]}" | sed -n 's/: test$//p' |
        if [ "$3" = "${2%:*}" ]; then
            grep -e "@$3$" -e '^node_cases$' -e '^selectors::every_listed_device'
        else
            grep -e "@$3$"
        fi
}

# plan_batches DEVICE: writes the device's batches, and prints for each its place in the queue, its suite, its device and its file.
plan_batches() {
    local target suite files index tier=0
    for target in ${targets[${1%:*}]}; do
        for suite in "${!batch_sizes[@]}"; do
            local group="$work/batches/$1.$target.$suite"
            listed "$suite" "$1" "$target" >"$group"
            if [ ! -s "$group" ]; then
                [ $tier != 0 ] || row tests "$1" "$suite" FAILED "the program lists no test for $target" >&2
                continue
            fi
            split -d -a 4 -l "${batch_sizes[$suite]}" "$group" "$group."
            files=("$group".*)
            for index in "${!files[@]}"; do
                echo "$((1000 * tier + 1000 * index / ${#files[@]})) $suite $1 ${files[index]##*/}"
            done
        done
        tier=$((tier + 1))
    done
}

# run_batches DEADLINE: takes the batches that no other worker has, until the time is over.
run_batches() {
    local suite device batch
    trap 'stop_jobs; exit' TERM
    while read -r suite device batch && [ "$SECONDS" -lt "$1" ]; do
        if mkdir "$work/results/$batch" 2>/dev/null; then run_batch "$suite" "$device" "$batch" "$1"; fi
    done <"$work/queue"
}

# run_batch SUITE DEVICE BATCH DEADLINE: writes a line for each test that ends: its name, and `ok`, `FAILED` or `ignored`.
run_batch() {
    local folder="$work/results/$3" status running
    local log="$folder/log" results="$folder/results" pending="$folder/pending"
    cp "$work/batches/$3" "$pending"
    while [ -s "$pending" ]; do
        idle_timeout=$test_timeout limited "$4" "$log" env "${test_variables[@]}" WGTENSOR_TEST_DEVICE="$2" \
            "$bin/$1" --test-threads 1 --color never --listed-in "$pending"
        status=$?
        read_results <"$log" >"$folder/new"
        running=$(sed -n 's/ running$//p' "$folder/new")
        if [ $status != 0 ] && [ $status != $out_of_time ]; then
            say "" "-- $1 on $2 $(ending $status)${running:+ in $running}" "$(grep -v -e '\.\.\. ok$' -e '^$' "$log" | head -n 60 | cut -c 1-400)"
            sed -i 's/ running$/ FAILED/' "$folder/new"
            # A crash at the start or at exit, or an error that the driver only logged, belongs to no one test.
            grep -q ' FAILED$' "$folder/new" || echo "(process:$3) FAILED" >>"$folder/new"
        fi
        if [ $status = $out_of_time ] && [ -n "$running" ]; then
            local seconds=$(($(date +%s) - $(stat -c %Y "$log"))) result="left out"
            # The deadline came before the timeout could. A test that was silent for half of the timeout counts as hung.
            [ "$seconds" -lt $((test_timeout / 2)) ] || result=FAILED
            row tests "$2" "$1" "$result" "the time ended $seconds s into $running"
        fi
        grep -v ' running$' "$folder/new" | tee -a "$results" | sed "s/^/$2 $1 /" >>"$out/tests.txt"
        [ -n "$running" ] && [ $status != $out_of_time ] || break
        without_results "$work/batches/$3" "$results" >"$pending"
    done
}

# Reads libtest's output, and prints each test's name and result. A driver may have printed between the two. The result
# of a test that did not end is `running`.
read_results() {
    local line name=""
    while IFS= read -r line || [ -n "$line" ]; do
        if [[ $line =~ ^test\ ([^ ]+)\ +\.\.\.\ (.*) ]]; then
            name=${BASH_REMATCH[1]} line=${BASH_REMATCH[2]}
        fi
        if [ -n "$name" ] && [[ $line =~ ^(ok|FAILED|ignored)($|[\ ,]) ]]; then
            echo "$name ${BASH_REMATCH[1]}"
            name=""
        fi
    done
    [ -z "$name" ] || echo "$name running"
}

# without_results NAMES RESULTS: the names that have no result.
without_results() { cut -d ' ' -f 1 "$2" | grep -v -x -F -f - "$1"; }

# count_results DEVICE: a row for each target, and the names of the tests that were left out.
count_results() {
    local target suite group passed failed ignored left_out result
    for target in ${targets[${1%:*}]}; do
        : >"$work/ended"
        : >"$work/left-out"
        for suite in "${!batch_sizes[@]}"; do
            group="$1.$target.$suite"
            cat "$work/results/$group".*/results 2>/dev/null | tee -a "$work/ended" >"$work/group"
            without_results "$work/batches/$group" "$work/group" | sed "s/.*/$1 $suite & left out/" >>"$work/left-out"
        done
        cat "$work/left-out" >>"$out/tests.txt"
        passed=$(grep -c ' ok$' "$work/ended") failed=$(grep -c ' FAILED$' "$work/ended")
        ignored=$(grep -c ' ignored$' "$work/ended") left_out=$(wc -l <"$work/left-out")
        result=passed
        [ "$passed" -gt 0 ] || result="left out"
        # The first target must have run, or this part would pass having shown nothing.
        if [ "$failed" != 0 ] || [ "$result $target" = "left out ${1%:*}" ]; then result=FAILED; fi
        row tests "$1" "$target" "$result" \
            "$passed passed, $failed failed, $ignored do not apply, $left_out left out for time; tests.txt names each"
    done
}

# sanitize DEVICE DEADLINE: looks for stray accesses, and then for races on shared memory, in the kernels of `check`.
sanitize() {
    local sanitizer tool deadline=$(($2 - ($2 - SECONDS) / 4))
    if ! sanitizer=$(PATH="$PATH:${CUDA_HOME:-/usr/local/cuda}/bin" command -v compute-sanitizer); then
        row tests "$1" compute-sanitizer "left out" "it is not installed"
        return
    fi
    # In some sandboxes it refuses the device.
    limited "$(share "$2" 4)" "$work/log" "$sanitizer" "$bin/wgtensor" check --device "$1" --filter arange
    if grep -q 'Device not supported' "$work/log"; then
        row tests "$1" compute-sanitizer "left out" "it does not support the device on this machine"
        return
    fi
    for tool in memcheck racecheck; do
        # Without cuBLAS, every kernel that runs is ours. memcheck gets most of the time.
        if_late="left out" fault_sign='^=+ (Invalid|Error|Program hit|Warning: Race)' reported tests "$1" "sanitizer, $tool" \
            "$deadline" env WGTENSOR_CUBLAS=0 \
            "$sanitizer" --tool $tool --error-exitcode 1 --print-limit 20 "$bin/wgtensor" check --device "$1"
        deadline=$2
    done
}

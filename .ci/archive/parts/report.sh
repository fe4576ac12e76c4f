# Sourced by `run`: runs commands under time limits, and writes the report as they go.

# The statuses of `limited` for a command that it stopped.
out_of_time=124
stalled=123

say() { printf '%s\n' "$@" | tee -a "$out/report.txt"; }
heading() { say "" "== [$(printf %3d "$SECONDS") s] $*"; }

# row PART DEVICE WHAT RESULT NOTE: a line of the closing table. RESULT is `passed`, `left out` or `FAILED`.
row() {
    printf '%-8s %-9s %-22s %-9s %s\n' "$@" | tee -a "$work/table" "$out/report.txt"
    [ "$4" != FAILED ] || : >"$work/failed"
}

print_table() {
    heading "summary of commit $(<"$here/commit"); the whole report is in $out"
    say "$(cat "$work/devices" "$work/table" 2>/dev/null)"
    [ ! -e "$work/failed" ]
}

stop_jobs() {
    local job
    for job in $(jobs -p); do kill "$job" 2>/dev/null; done
}

# limited DEADLINE LOG COMMAND...: runs the command with its output in LOG, and gives its status.
#
# It stops the command when SECONDS reaches DEADLINE or, if `idle_timeout` is set, after so many seconds with no output.
# It does not wait for a command that it stopped, since a process that hangs in a driver may never end.
# If `is_shown` is set, the output goes to the report as it comes, so that it outlives a machine that is taken away.
limited() {
    local deadline=$1 log=$2 pid reader status=0
    : >"$log"
    [ "$SECONDS" -lt "$deadline" ] || return $out_of_time
    # `timeout` gives the command a process group, and passes our signal on to all of it.
    timeout --kill-after 2 $((deadline - SECONDS + 2)) "${@:3}" </dev/null >>"$log" 2>&1 &
    pid=$!
    exec {reader}<"$log"
    while kill -0 $pid && [ $status = 0 ]; do
        sleep 0.1
        [ -z "${is_shown:-}" ] || tee -a "$out/report.txt" <&$reader
        [ "$SECONDS" -lt "$deadline" ] || status=$out_of_time
        [ -z "${idle_timeout:-}" ] || [ $(($(date +%s) - $(stat -c %Y "$log"))) -lt "$idle_timeout" ] || status=$stalled
    done 2>/dev/null
    [ -z "${is_shown:-}" ] || tee -a "$out/report.txt" <&$reader
    exec {reader}<&-
    if [ $status != 0 ] && kill $pid 2>/dev/null; then
        disown $pid
        return $status
    fi
    wait $pid 2>/dev/null
}

# ending STATUS: how a command ended, in words.
ending() {
    if [ "$1" = $out_of_time ]; then
        echo "ran out of time"
    elif [ "$1" = $stalled ]; then
        echo "hung"
    elif [ "$1" -gt 128 ]; then
        echo "crashed with SIG$(kill -l "$1")"
    else
        echo "exited with $1"
    fi
}

# reported PART DEVICE WHAT DEADLINE COMMAND...: runs a command, with its output in the report, and adds its row.
#
# The row's note is the output's last line, or the last that matches `note_from`. Running out of time is a failure,
# unless `if_late` gives another result and no line of the output matches `fault_sign`.
reported() {
    local log="$work/log" status last
    if [ "$SECONDS" -ge "$4" ]; then
        row "${@:1:3}" "${if_late:-FAILED}" "no time was left"
        return
    fi
    say "" "-- $3 ($2)"
    is_shown=1 limited "$4" "$log" "${@:5}"
    status=$?
    [ $status = 0 ] || local note_from=.
    last=$(grep -e "${note_from:-.}" "$log" | tail -n 1 | tr -s ' ' | cut -c 1-240)
    if [ $status = $out_of_time ] && [ -n "${fault_sign:-}" ] && grep -q -E "$fault_sign" "$log"; then local if_late=FAILED; fi
    case $status in
    0) row "${@:1:3}" passed "${last# }" ;;
    "$out_of_time") row "${@:1:3}" "${if_late:-FAILED}" "it $(ending $status)" ;;
    *) row "${@:1:3}" FAILED "it $(ending $status), after: ${last# }" ;;
    esac
}

# share DEADLINE COUNT: the deadline of the first of COUNT steps that divide the time until DEADLINE.
share() { echo $((SECONDS + ($1 - SECONDS) / $2)); }

// Counts the command buffers that the device has run. One invocation runs at the end of each compute pass.
// `ledger.rs` explains the scheme, and keeps the host's copy of the same state.

struct Ledger {
    serial: u32,
    // Each run of copies clears one of these, since it cannot run a shader.
    marks: array<u32, 7>,
}

@group(0) @binding(1) var<storage, read_write> ledger: Ledger;

@compute @workgroup_size(1)
fn count_pass() {
    var serial = ledger.serial + 1u;
    for (var mark = 0u; mark < 7u; mark++) {
        serial += u32(ledger.marks[mark] == 0u);
        ledger.marks[mark] = 1u;
    }
    ledger.serial = serial;
}

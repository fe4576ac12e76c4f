//! Dead code elimination: marks the registers that side effects depend on, and drops the instructions and scopes that
//! nothing needs.

use crate::backend::cpu::interp::program::{Instr, LaneProgram, Masking, rewrite};

/// In checked mode every load stays, since even an unused one may be a fault.
pub(super) fn remove(program: &mut LaneProgram, checked: bool) {
    let mut live = vec![false; program.registers];
    // A loop's variable may be read above the instruction that writes it, so repeat until nothing is added.
    while mark(&mut program.body, &mut live, checked) {}
    mark(&mut program.setup, &mut live, false);
    sweep(&mut program.body, &live, checked);
    sweep(&mut program.setup, &live, false);
    unwrap_unused_scopes(program);
    program.constants.retain(|&(register, _)| live[register as usize]);
    program.builtins.retain(|&(register, _)| live[register as usize]);
}

fn is_needed(instr: &mut Instr, live: &[bool], checked: bool) -> bool {
    let mut needed = !instr.is_pure() || checked && matches!(instr, Instr::Load { .. });
    instr.registers(|register, written| needed |= written && live[*register as usize]);
    needed
}

/// Marks the registers that the block's needed instructions read, and returns whether any is newly live.
fn mark(block: &mut [Instr], live: &mut [bool], checked: bool) -> bool {
    let mut added = false;
    for instr in block.iter_mut().rev() {
        for inner in instr.blocks() {
            added |= mark(inner, live, checked);
        }
        if is_needed(instr, live, checked) {
            instr.registers(|register, written| {
                added |= !written && !std::mem::replace(&mut live[*register as usize], true)
            });
        }
    }
    added
}

fn sweep(block: &mut Vec<Instr>, live: &[bool], checked: bool) {
    block.retain_mut(|instr| {
        instr.blocks().for_each(|inner| sweep(inner, live, checked));
        is_needed(instr, live, checked)
    });
}

/// A scope is unused once nothing in it exits it, or assigns to a variable that it owns.
fn unwrap_unused_scopes(program: &mut LaneProgram) {
    let mut used = vec![false; program.scopes];
    rewrite(&mut program.body, &mut |instr, block| {
        if let Instr::Exit { scope }
        | Instr::Assign { masking: Masking { owner: Some(scope), .. }, .. }
        | Instr::Insert { masking: Masking { owner: Some(scope), .. }, .. } = instr
        {
            used[scope as usize] = true;
        }
        match instr {
            Instr::Scope { id, body } if !used[id as usize] => block.extend(body),
            other => block.push(other),
        }
    });
}

//! Passes that find where the machine may take a fast path: loops whose lanes can be compacted, buffers that are only
//! added to, and results that can be computed straight into memory.

use naga::AtomicFunction::{Add, Subtract};
use rustc_hash::FxHashSet;

use crate::backend::cpu::interp::program::{
    Atomic, Instr, LaneProgram, LoopCarried, Masking, RegionKind, rewrite, walk,
};

/// Records on each loop what it shares with the code around it, which allows the machine to compact its lanes.
pub(super) fn find_carried(program: &mut LaneProgram) {
    walk(&mut program.body, &mut |instr| {
        if let Instr::Loop { body, carried, .. } = instr {
            *carried = Some(Box::new(carried_by(body)));
        }
    });
}

fn carried_by(body: &mut [Instr]) -> LoopCarried {
    let [mut read, mut assigned, mut defined, mut scopes, mut own_scopes] = [(); 5].map(|()| FxHashSet::default());
    walk(body, &mut |instr| {
        let assigns = matches!(instr, Instr::Assign { .. } | Instr::Insert { .. });
        instr.registers(|&mut register, written| match (written, assigns) {
            (false, _) => read.extend([register]),
            (true, true) => assigned.extend([register]),
            (true, false) => defined.extend([register]),
        });
        match *instr {
            Instr::Scope { id, .. } => own_scopes.extend([id]),
            Instr::Exit { scope } => scopes.extend([scope]),
            Instr::Assign { masking: Masking { owner, .. }, .. }
            | Instr::Insert { masking: Masking { owner, .. }, .. } => scopes.extend(owner),
            _ => {}
        }
    });
    let variables: Vec<_> = assigned.difference(&defined).copied().collect();
    let values = read.difference(&defined).copied().filter(|register| !assigned.contains(register));
    LoopCarried {
        registers: variables.iter().copied().chain(values).collect(),
        variables: variables.len(),
        scopes: scopes.difference(&own_scopes).copied().collect(),
    }
}

/// Marks the buffers that are only added to, by atomics whose results are never read.
pub(super) fn find_accumulators(program: &mut LaneProgram) {
    let reads = reads(program);
    let mut only_added_to = vec![None; program.regions.len()];
    walk(&mut program.body, &mut |instr| match instr {
        Instr::Atomic { function: Atomic::Wgsl(Add | Subtract), to, access, .. } if reads[*to as usize] == 0 => {
            only_added_to[access.region].get_or_insert(true);
        }
        Instr::Atomic { access, .. }
        | Instr::Load { access, .. }
        | Instr::Store { access, .. }
        | Instr::ApplyAndStore { access, .. } => only_added_to[access.region] = Some(false),
        _ => {}
    });
    for (region, is_only_added_to) in program.regions.iter_mut().zip(only_added_to) {
        if region.kind == RegionKind::ReadWrite && is_only_added_to == Some(true) {
            region.kind = RegionKind::Accumulator;
        }
    }
}

/// Fuses each op with the store just after it, where nothing else reads its result.
pub(super) fn fuse_stores(program: &mut LaneProgram) {
    let reads = reads(program);
    rewrite(&mut program.body, &mut |mut instr, block| {
        if let (Some(&Instr::Apply { op, to, arguments }), Instr::Store { from, access }) = (block.last(), &instr)
            && (to, reads[to as usize], access.wide) == (*from, 1, false)
        {
            instr = Instr::ApplyAndStore { op, arguments, access: access.clone() };
            block.pop();
        }
        block.push(instr);
    });
}

/// How many instructions of the body read each register.
fn reads(program: &mut LaneProgram) -> Vec<u32> {
    let mut reads = vec![0; program.registers];
    walk(&mut program.body, &mut |instr| {
        instr.registers(|register, written| reads[*register as usize] += u32::from(!written));
    });
    reads
}

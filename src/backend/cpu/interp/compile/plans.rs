//! Passes that find where the machine may take a faster way: loops that can shed lanes, buffers that only count, and
//! results that are only stored.

use rustc_hash::FxHashSet;

use crate::backend::cpu::interp::program::{Atomic, Carried, Instr, Keep, Program, RegionKind, walk};

/// Notes on each loop what it shares with the code around it.
pub(super) fn find_carried(program: &mut Program) {
    walk(&mut program.body, &mut |instr| {
        if let Instr::Repeat { body, carried, .. } = instr {
            *carried = Some(Box::new(carried_by(body)));
        }
    });
}

fn carried_by(body: &mut [Instr]) -> Carried {
    let [mut read, mut assigned, mut defined, mut scopes, mut own_scopes] = [(); 5].map(|()| FxHashSet::default());
    walk(body, &mut |instr| {
        let assigns = matches!(instr, Instr::Assign { .. } | Instr::Place { .. });
        instr.registers(|&mut register, written| match (written, assigns) {
            (false, _) => read.extend([register]),
            (true, true) => assigned.extend([register]),
            (true, false) => defined.extend([register]),
        });
        match *instr {
            Instr::Scope { id, .. } => own_scopes.extend([id]),
            Instr::Exit { scope } => scopes.extend([scope]),
            Instr::Assign { keep: Keep { owner, .. }, .. } | Instr::Place { keep: Keep { owner, .. }, .. } => {
                scopes.extend(owner)
            }
            _ => {}
        }
    });
    let variables: Vec<_> = assigned.difference(&defined).copied().collect();
    let values = read.difference(&defined).copied().filter(|register| !assigned.contains(register));
    Carried {
        registers: variables.iter().copied().chain(values).collect(),
        variables: variables.len(),
        scopes: scopes.difference(&own_scopes).copied().collect(),
    }
}

/// Marks the buffers that are only added to, by atomics whose results nobody reads.
pub(super) fn find_tallies(program: &mut Program) {
    let reads = reads(program);
    let mut verdicts = vec![None; program.regions.len()];
    walk(&mut program.body, &mut |instr| match instr {
        Instr::Atomic { function: Atomic::Add | Atomic::Subtract, to, access, .. } if reads[*to as usize] == 0 => {
            verdicts[access.region].get_or_insert(true);
        }
        Instr::Atomic { access, .. }
        | Instr::Load { access, .. }
        | Instr::Store { access, .. }
        | Instr::ApplyAndStore { access, .. } => verdicts[access.region] = Some(false),
        _ => {}
    });
    for (region, verdict) in program.regions.iter_mut().zip(verdicts) {
        if region.kind == RegionKind::ReadWrite && verdict == Some(true) {
            region.kind = RegionKind::Tally;
        }
    }
}

/// Joins each op to the store just after it, where nothing else reads its result.
pub(super) fn join_stores(program: &mut Program) {
    fn join(block: &mut Vec<Instr>, reads: &[u32]) {
        for mut instr in std::mem::take(block) {
            instr.blocks().for_each(|inner| join(inner, reads));
            if let (Some(&Instr::Apply { op, to, arguments }), Instr::Store { from, access }) = (block.last(), &instr)
                && (to, reads[to as usize], access.wide) == (*from, 1, false)
            {
                instr = Instr::ApplyAndStore { op, arguments, access: access.clone() };
                block.pop();
            }
            block.push(instr);
        }
    }
    let reads = reads(program);
    join(&mut program.body, &reads);
}

/// How many instructions of the body read each register.
fn reads(program: &mut Program) -> Vec<u32> {
    let mut reads = vec![0; program.registers];
    walk(&mut program.body, &mut |instr| {
        instr.registers(|register, written| reads[*register as usize] += u32::from(!written));
    });
    reads
}

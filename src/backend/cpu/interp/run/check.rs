//! Checked mode: finds the faults that a software driver hides and a real GPU exposes.
//!
//! The machine reports each access, barrier and loop iteration to a [`Checker`]. For each word, the checker remembers
//! the last writer and two readers, with the number of barriers that each had passed. Two accesses race if they come
//! from different invocations, one of them writes, and no barrier lies between them.

use std::sync::atomic::{AtomicU8, Ordering};

use naga::{Barrier, Span};
use rustc_hash::FxHashMap;

use super::findings::{Fault, Findings};
use super::mask::Mask;
use super::races::{AccessStamp, CurrentAccess};
use super::value::Value;
use super::{Outcome, Words};
use crate::backend::cpu::interp::program::{Access, LaneProgram, Region, RegionKind};
use crate::backend::cpu::interp::{MAX_LANES, SUBGROUP_LANES};
use crate::error::error;
use crate::kernel::Source;

/// Lavapipe silently ends an invocation's loops after this many iterations in all.
const MAX_ITERATIONS: u32 = 65_535;
/// The alignment that Vulkan requires of a cooperative matrix's start and stride, in bytes.
const MATRIX_ALIGNMENT: u64 = 16;

/// For each word of a buffer, a bit for each of its bytes that holds a value.
pub(crate) type Written = [AtomicU8];
const WHOLE_WORD: u8 = 0b1111;

/// What an access does to a word.
#[derive(Clone, Copy)]
pub(super) enum AccessKind<'a> {
    Read,
    Write,
    /// An atomic that depends on the word's value.
    Update,
    /// A compare-exchange. It usually follows a load that other invocations may overtake, and is no race with that
    /// load.
    CompareExchange,
    /// `atomicAnd` with this operand. The bytes that it clears count as written, since a narrow store starts this way.
    Clear(&'a Value),
}

/// The earlier accesses to a word that a new access could race with.
#[derive(Clone, Copy, Default)]
struct History {
    writer: AccessStamp,
    readers: [AccessStamp; 2],
}

/// The earlier accesses to an atomic in workgroup memory.
#[derive(Default)]
struct AtomicHistory {
    loaders: [AccessStamp; 2],
    storers: [AccessStamp; 2],
    updaters: [AccessStamp; 2],
}

impl AtomicHistory {
    /// Records an access, and returns one that it races with and a verb for the report. Updates commute with each
    /// other, but the effect of a load or store among them depends on an order that differs among devices.
    fn record(&mut self, now: CurrentAccess, how: AccessKind) -> Option<(AccessStamp, &'static str)> {
        let conflict = |stamps: [AccessStamp; 2], did| stamps.into_iter().find(|&it| now.races(it)).map(|it| (it, did));
        let (conflict, peers) = match how {
            AccessKind::Read => (conflict(self.updaters, "updated"), &mut self.loaders),
            AccessKind::Write => (conflict(self.updaters, "updated"), &mut self.storers),
            AccessKind::CompareExchange => return None,
            _ => (conflict(self.loaders, "read").or(conflict(self.storers, "wrote")), &mut self.updaters),
        };
        now.record_in(peers);
        conflict
    }
}

/// Follows one launch.
pub(crate) struct Checker<'a> {
    program: &'a LaneProgram,
    pub(super) findings: Findings<'a>,
    grid: [u32; 3],
    /// For each storage buffer, which of its bytes hold values.
    written: &'a [&'a Written],
    /// The length of each region, in words, or in half words if it has f16s.
    sizes: Vec<usize>,
    /// For each word of each region that can be written. It grows as words are touched.
    histories: Vec<Vec<History>>,
    /// By region and word.
    atomics: FxHashMap<(usize, usize), AtomicHistory>,
    /// The number of the batch's first invocation, counted from 1 over the launch.
    first_invocation: u64,
    lanes: usize,
    /// This and the next two count the barriers that have been passed.
    storage_barriers: u32,
    workgroup_barriers: u32,
    subgroup_barriers: [u32; MAX_LANES / SUBGROUP_LANES],
    /// For each lane, how many loop iterations it has run in all.
    iterations: Vec<u32>,
}

impl<'a> Checker<'a> {
    pub fn new(
        program: &'a LaneProgram,
        source: &'a Source,
        buffers: &[Words],
        written: &'a [&'a Written],
        grid: [u32; 3],
    ) -> crate::Result<Self> {
        let size = |(index, region): (usize, &Region)| match region.kind {
            RegionKind::Workgroup { words } => words,
            RegionKind::Private { .. } => 0,
            _ => buffers[index].len() << usize::from(region.has_halves),
        };
        // The histories are reserved now, so that a launch cannot run out of memory halfway.
        let reserve = |(index, region): (usize, &Region)| {
            let words = if region.kind == RegionKind::ReadOnly { 0 } else { size((index, region)) };
            let (mut histories, bytes) = (Vec::new(), words.saturating_mul(size_of::<History>()));
            let reserved = histories.try_reserve_exact(words).map(|()| histories);
            reserved.map_err(|_| error!(OutOfMemory, "the host cannot allocate {bytes} bytes for checked mode"))
        };
        Ok(Self {
            program,
            findings: Findings::new(source),
            grid,
            written,
            sizes: program.regions.iter().enumerate().map(size).collect(),
            histories: program.regions.iter().enumerate().map(reserve).collect::<crate::Result<_>>()?,
            atomics: FxHashMap::default(),
            first_invocation: 1,
            lanes: 0,
            storage_barriers: 0,
            workgroup_barriers: 0,
            subgroup_barriers: [0; _],
            iterations: Vec::new(),
        })
    }

    pub(super) fn start_batch(&mut self, group: [u32; 3], lanes: usize) {
        let index = (0..3).rev().fold(0, |index, axis| index * u64::from(self.grid[axis]) + u64::from(group[axis]));
        self.first_invocation = 1 + index * self.program.group_lanes() as u64;
        self.lanes = lanes;
        self.iterations.clear();
        self.iterations.resize(lanes, 0);
        // The regions after the uniform and the storage buffers are workgroup memory, which each batch has anew.
        self.histories[self.written.len() + 1..].iter_mut().for_each(Vec::clear);
        self.atomics.clear();
    }

    pub(super) fn bound(&mut self, index: &Value, len: &Value, mask: &Mask, span: Span) -> Outcome {
        let len = len.lane(0, false);
        let stray = mask.iter(self.lanes).find(|&lane| index.lane(lane, false) >= len);
        let Some(lane) = stray.filter(|_| !self.findings.has(Fault::OutOfBounds, span)) else {
            return Ok(());
        };
        let (who, index) = (self.name(lane), index.lane(lane, false));
        let details = format!("{who} uses the index {index} where there are {len} items");
        self.findings.add(Fault::OutOfBounds, span, &details)
    }

    /// `sources` are the lanes that a shuffle reads, counted within each subgroup.
    pub(super) fn shuffle(&mut self, sources: &Value, may_leave: bool, mask: &Mask, span: Span) -> Outcome {
        let reads_inactive = |&lane: &usize| {
            let source = sources.lane(lane, false) as usize;
            if source >= SUBGROUP_LANES {
                return !may_leave;
            }
            let member = lane - lane % SUBGROUP_LANES + source;
            member >= self.lanes || mask.lanes.lane(member, false) == 0
        };
        let reader = mask.iter(self.lanes).find(reads_inactive);
        let Some(lane) = reader.filter(|_| !self.findings.has(Fault::InactiveLane, span)) else {
            return Ok(());
        };
        let (who, source) = (self.name(lane), sources.lane(lane, false));
        let details = format!("{who} reads lane {source} of its subgroup, which does not take part in this call");
        self.findings.add(Fault::InactiveLane, span, &details)
    }

    /// `place` is the start and the stride of a load or a store, in bytes.
    pub(super) fn matrix(&mut self, place: [&Value; 2], mask: &Mask, span: Span) -> Outcome {
        let place_of = |lane| place.map(|value| value.lane(lane, false));
        for lane in mask.iter(self.lanes) {
            // Comparing each lane with the next one round its subgroup compares them all.
            let next = lane - lane % SUBGROUP_LANES + (lane + 1) % SUBGROUP_LANES;
            let [start, stride] = place_of(lane);
            let (fault, what) = if mask.lanes.lane(next, false) == 0 {
                (Fault::DivergentMatrix, format!("takes part, and {} does not", self.name(next)))
            } else if place_of(next) != [start, stride] {
                (Fault::DivergentMatrix, format!("and {} give different pointers or strides", self.name(next)))
            } else if (start | stride) % MATRIX_ALIGNMENT != 0 {
                let rule = format!("Vulkan needs multiples of {MATRIX_ALIGNMENT}");
                (
                    Fault::MisalignedMatrix,
                    format!("starts at byte {start}, with a stride of {stride} bytes, and {rule}"),
                )
            } else {
                continue;
            };
            if self.findings.has(fault, span) {
                break;
            }
            return self.findings.add(fault, span, &format!("{} {what}", self.name(lane)));
        }
        Ok(())
    }

    pub(super) fn barrier(&mut self, barrier: Barrier, mask: &Mask, span: Span) -> Outcome {
        if barrier == Barrier::SUB_GROUP {
            let before = self.subgroup_barriers;
            for subgroup in mask.iter(self.lanes).map(|lane| lane / SUBGROUP_LANES) {
                self.subgroup_barriers[subgroup] = before[subgroup].wrapping_add(1);
            }
            return Ok(());
        }
        if mask.active != self.lanes {
            let present = mask.iter(self.lanes).next().unwrap_or(0);
            let absent = (0..self.lanes).find(|&lane| mask.lanes.lane(lane, false) == 0).unwrap_or(0);
            let (present, absent) = (self.name(present), self.name(absent));
            // What the barrier orders is now unknown, so later races cannot be judged.
            let what = format!("a barrier in divergent control flow: {present} reaches it, and {absent} does not");
            return Err(self.findings.stop(span, &what));
        }
        self.storage_barriers += u32::from(barrier.contains(Barrier::STORAGE));
        self.workgroup_barriers += u32::from(barrier.contains(Barrier::WORK_GROUP));
        Ok(())
    }

    pub(super) fn iteration(&mut self, mask: &Mask, span: Span) -> Outcome {
        // A user's kernel may loop for as long as it likes. After a finding it gets the limit too, since a value read
        // out of bounds could keep a loop from ever ending.
        if self.program.is_users && self.findings.is_empty() {
            return Ok(());
        }
        for lane in mask.iter(self.lanes) {
            self.iterations[lane] += 1;
            if self.iterations[lane] > MAX_ITERATIONS {
                let who = self.name(lane);
                let what = match self.program.is_users {
                    true => format!("checking stopped, as {who} looped {MAX_ITERATIONS} more times after a finding"),
                    false => {
                        format!("{who} loops more than {MAX_ITERATIONS} times in all, which some drivers cut short")
                    }
                };
                return Err(self.findings.stop(span, &what));
            }
        }
        Ok(())
    }

    /// Checks an access whose address counts words. Regions with f16s are reported separately, in half words, and
    /// private variables cannot race.
    pub(super) fn access(&mut self, access: &Access, address: &Value, mask: &Mask, how: AccessKind) -> Outcome {
        match self.program.regions[access.region] {
            Region { has_halves: true, .. } | Region { kind: RegionKind::Private { .. }, .. } => Ok(()),
            _ => self.access_units(access, address, mask, how),
        }
    }

    /// Checks an access whose address counts words, or half words if the region has f16s.
    pub(super) fn access_units(&mut self, access: &Access, address: &Value, mask: &Mask, how: AccessKind) -> Outcome {
        if access.region == 0 {
            return Ok(());
        }
        // If every lane reads the same word of a read-only buffer, checking one lane is enough.
        let is_shared =
            matches!(address, Value::Uniform(_)) && self.program.regions[access.region].kind == RegionKind::ReadOnly;
        for lane in mask.iter(self.lanes).take(if is_shared { 1 } else { self.lanes }) {
            let first = access.word(address, lane) as usize;
            for word in first..=first + usize::from(access.wide) {
                self.check_word(access, word, lane, how)?;
            }
        }
        Ok(())
    }

    /// Checks one lane's access to one word: its bounds, then whether the word was ever written, then races.
    #[inline]
    fn check_word(&mut self, access: &Access, word: usize, lane: usize, how: AccessKind) -> Outcome {
        let kind = self.program.regions[access.region].kind;
        if word >= self.sizes[access.region] {
            // Most such accesses have been reported already, by their index.
            if self.findings.has_any(Fault::OutOfBounds) {
                return Ok(());
            }
            return self.word_fault(Fault::OutOfBounds, access, word, lane, "reaches", None);
        }
        let held = match self.written.get(access.region - 1) {
            // A user's outputs and workgroup variables start as zeros.
            _ if self.program.is_users => true,
            Some(written) if self.program.regions[access.region].has_halves => {
                let bytes = 0b11 << (word % 2 * 2);
                let stored = if matches!(how, AccessKind::Read) { 0 } else { bytes };
                written[word / 2].fetch_or(stored, Ordering::Relaxed) & bytes != 0
            }
            Some(written) => note_bytes(&written[word], how, lane),
            None => self.histories[access.region].get(word).is_some_and(|history| history.writer.invocation != 0),
        };
        if !held && matches!(how, AccessKind::Read | AccessKind::Update | AccessKind::CompareExchange) {
            self.word_fault(Fault::Unwritten, access, word, lane, "reads", None)?;
        }
        if kind == RegionKind::ReadOnly {
            return Ok(());
        }

        let barriers = if kind == RegionKind::ReadWrite { self.storage_barriers } else { self.workgroup_barriers };
        let subgroup_barriers = self.subgroup_barriers[lane / SUBGROUP_LANES];
        let stamp = AccessStamp { invocation: self.first_invocation + lane as u64, barriers, subgroup_barriers };
        let now = CurrentAccess { stamp, first_invocation: self.first_invocation };
        let races = |earlier: &AccessStamp| !access.atomic && now.races(*earlier);
        let histories = &mut self.histories[access.region];
        if histories.len() <= word {
            histories.resize(word + 1, History::default());
        }
        let history = &mut histories[word];
        let mut conflict = Some(history.writer).filter(races).map(|writer| (writer, "wrote"));
        if let AccessKind::Read = how {
            now.record_in(&mut history.readers);
        } else {
            conflict = conflict.or(history.readers.into_iter().find(races).map(|reader| (reader, "read")));
            history.writer = stamp;
        }
        if access.atomic && kind != RegionKind::ReadWrite {
            conflict = self.atomics.entry((access.region, word)).or_default().record(now, how);
        }
        let Some(conflict) = conflict else {
            return Ok(());
        };
        let verb = if let AccessKind::Read = how { "reads" } else { "writes" };
        self.word_fault(Fault::Race, access, word, lane, verb, Some(conflict))
    }

    /// Reports a fault at a word. For a race, `conflict` is the earlier access and a verb for what it did.
    #[cold]
    fn word_fault(
        &mut self,
        fault: Fault,
        access: &Access,
        word: usize,
        lane: usize,
        verb: &str,
        conflict: Option<(AccessStamp, &str)>,
    ) -> Outcome {
        if self.findings.has(fault, access.span) {
            return Ok(());
        }
        let Region { name: variable, has_halves, .. } = &self.program.regions[access.region];
        let unit = if *has_halves { "half word" } else { "word" };
        let mut details = format!("{} {verb} {unit} {word} of `{variable}`", self.name(lane));
        if let Some((conflict, did)) = conflict {
            details +=
                &format!(", which {} {did} with no barrier between them", self.invocation_name(conflict.invocation));
        }
        self.findings.add(fault, access.span, &details)
    }

    fn name(&self, lane: usize) -> String {
        self.invocation_name(self.first_invocation + lane as u64)
    }

    fn invocation_name(&self, invocation: u64) -> String {
        let size = self.program.group_lanes() as u64;
        let (group, [width, height, _]) = ((invocation - 1) / size, self.grid.map(u64::from));
        format!(
            "invocation {} of workgroup {:?}",
            (invocation - 1) % size,
            [group % width, group / width % height, group / width / height]
        )
    }
}

/// Marks the bytes of a storage word that an access writes, and returns whether any byte held a value before.
#[inline]
fn note_bytes(written: &AtomicU8, how: AccessKind, lane: usize) -> bool {
    let bytes = match how {
        AccessKind::Read | AccessKind::Update | AccessKind::CompareExchange => {
            return written.load(Ordering::Relaxed) != 0;
        }
        AccessKind::Write => WHOLE_WORD,
        AccessKind::Clear(operand) => {
            let kept = (operand.lane(lane, false) as u32).to_le_bytes();
            (0..4).filter(|&byte| kept[byte] == 0).fold(0, |bytes, byte| bytes | 1 << byte)
        }
    };
    // A load and a store are enough: checked mode runs a launch on one thread, and nothing else uses its outputs.
    let before = written.load(Ordering::Relaxed);
    written.store(before | bytes, Ordering::Relaxed);
    before != 0
}

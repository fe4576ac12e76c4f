//! Recognises work that repeats, so that it can be launched as graphs.
//!
//! A *run* is the commands between two transfers or waits, and is known by their shapes. A run that keeps coming back
//! is cut into a head, which is launched directly so that the GPU starts at once, and a few *segments*. While the
//! stream's commands follow such a run, those of a segment are held back, and its last one launches them as one graph.
//! The GPU then runs one segment while the host records the next.

use std::collections::VecDeque;
use std::ops::Range;

use super::command::{Action, Command};
use super::graph::Graph;
use crate::cache::hash_of;

/// The most runs that a stream remembers. A new one replaces the one that was seen longest ago.
const MAX_RUNS: usize = 32;
/// The most commands in all of those runs, which bounds the memory of their graphs.
const MAX_COMMANDS: usize = 16_384;
/// Enough launches of a graph to repay its capture. On an H200 that took 5 µs a node, and each launch saved 3 µs.
const PAYING_LAUNCHES: usize = 8;
/// The most sightings that a run must ever have before it is captured.
const MAX_SIGHTINGS: usize = 64;
/// A run that reaches this length with no wait ends by itself, at the end of the period that it is in. So it has fewer
/// than twice as many commands.
const LONG_RUN: usize = 2048;
/// The most graphs for one segment, which differ in the addresses that cuBLAS is given.
const MAX_GRAPHS: usize = 4;
/// A segment whose graphs have failed this often is launched directly from then on.
const MAX_FAILURES: u32 = 3;

/// Which runs are launched as graphs, and how they are cut.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    /// How often, at least, a run is launched directly first. It is at least 1, so that a launch which the driver refuses fails
    /// its own op.
    pub sightings: usize,
    /// The number of commands that are launched directly at the start of each run.
    pub head: usize,
    /// The most segments in a run.
    pub graphs: usize,
    /// The fewest commands in a segment.
    pub min_segment: usize,
}

impl Policy {
    /// On an H200, a graph of 8 small kernels took 15 µs where launching them took 37 µs. The other numbers were chosen
    /// by reasoning.
    pub const REPEATED: Self = Self { sightings: 2, head: 4, graphs: 4, min_segment: 8 };
    pub const NEVER: Self = Self { graphs: 0, ..Self::REPEATED };
    /// Replays even a single kernel, so that the tests of each op go through graphs.
    pub const EAGER: Self = Self { sightings: 1, head: 0, min_segment: 1, ..Self::REPEATED };
}

pub(super) struct Runs {
    policy: Policy,
    /// The sightings after which a run is replayed. It doubles when a run is forgotten before its graphs have paid, as
    /// happens when a server's requests have more lengths than a stream remembers.
    patience: usize,
    /// The shapes of the commands since the last transfer or wait.
    current: Vec<u64>,
    /// The length at which the current run ends, if it is a long one.
    end: Option<usize>,
    /// The most recently seen is first.
    known: VecDeque<Run>,
    /// The known run that starts as the current one does.
    following: Option<usize>,
}

struct Run {
    shapes: Vec<u64>,
    sightings: usize,
    /// Its sightings when it began to be replayed.
    replayed_from: Option<usize>,
    segments: Vec<Segment>,
}

#[derive(Default)]
pub(super) struct Segment {
    positions: Range<usize>,
    /// The most recently launched is first.
    graphs: VecDeque<Graph>,
    /// The hashes of the latest sets of cuBLAS's addresses for which there was no graph.
    misses: VecDeque<u64>,
    pub failures: u32,
}

/// A command's place in a segment.
pub(super) struct Place<'a> {
    pub segment: &'a mut Segment,
    /// The number of the segment's commands before this one.
    pub index: usize,
    pub is_last: bool,
}

impl Runs {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            patience: policy.sightings,
            current: Vec::new(),
            end: None,
            known: VecDeque::new(),
            following: None,
        }
    }

    /// Adds a command to the current run. Returns its place, if the run is known and has a segment there.
    pub fn advance(&mut self, shape: u64) -> Option<Place<'_>> {
        if self.current.len() == LONG_RUN {
            self.end = Some(LONG_RUN.next_multiple_of(period(&self.current)));
        }
        if self.end == Some(self.current.len()) {
            self.finish();
        }
        let position = self.current.len();
        self.current.push(shape);
        let has_diverged = self.following.map(|run| self.known[run].shapes.get(position) != Some(&shape));
        if has_diverged.unwrap_or(position == 0) {
            let repeats = |run: &Run| run.replayed_from.is_some() && run.shapes.starts_with(&self.current);
            self.following = self.known.iter().position(repeats);
        }
        let segment = self.known[self.following?].segments.iter_mut().find(|it| it.positions.contains(&position))?;
        let Range { start, end } = segment.positions;
        (segment.failures < MAX_FAILURES).then_some(Place {
            segment,
            index: position - start,
            is_last: position + 1 == end,
        })
    }

    /// Whether a transfer now would end a run that might become a graph.
    pub fn is_under_way(&self) -> bool {
        self.policy.graphs > 0 && !self.current.is_empty()
    }

    /// Ends the current run, and remembers it.
    pub fn finish(&mut self) {
        if self.segment_count(self.current.len()) > 0 {
            let known = self.known.iter().position(|run| run.shapes == self.current);
            let mut run = known.and_then(|index| self.known.remove(index)).unwrap_or_else(|| Run {
                shapes: self.current.clone(),
                sightings: 0,
                replayed_from: None,
                segments: self.cut(self.current.len()),
            });
            run.sightings = run.sightings.saturating_add(1);
            run.replayed_from = run.replayed_from.or((run.sightings >= self.patience).then_some(run.sightings));
            self.known.push_front(run);
            self.forget_oldest();
        }
        self.abandon();
    }

    /// Forgets runs until the rest are within bounds.
    fn forget_oldest(&mut self) {
        let commands = |known: &VecDeque<Run>| known.iter().map(|run| run.shapes.len()).sum::<usize>();
        while self.known.len() > MAX_RUNS || commands(&self.known) > MAX_COMMANDS {
            let launches = self.known.pop_back().and_then(|run| Some(run.sightings - run.replayed_from?));
            self.patience = match launches {
                None | Some(0) => self.patience,
                Some(1..PAYING_LAUNCHES) => (2 * self.patience).min(MAX_SIGHTINGS),
                Some(_) => (self.patience / 2).max(self.policy.sightings),
            };
        }
    }

    /// Ends the current run without remembering it.
    pub fn abandon(&mut self) {
        self.current.clear();
        (self.end, self.following) = (None, None);
    }

    /// Forgets every run, and destroys their graphs.
    pub fn clear(&mut self) {
        *self = Self::new(self.policy);
    }

    fn segment_count(&self, len: usize) -> usize {
        (len.saturating_sub(self.policy.head) / self.policy.min_segment).min(self.policy.graphs)
    }

    /// Cuts what follows the head into equal segments. The GPU cannot start the first until the host has recorded it,
    /// and runs the last after the host has finished, so neither should be long.
    fn cut(&self, len: usize) -> Vec<Segment> {
        let (head, count) = (self.policy.head, self.segment_count(len));
        let boundary = |segment: usize| head + ((len - head) * segment).div_ceil(count);
        (0..count).map(|at| Segment { positions: boundary(at)..boundary(at + 1), ..Segment::default() }).collect()
    }
}

impl Segment {
    /// Takes out the graph that can be updated to these commands.
    pub fn take_graph(&mut self, commands: &[Command]) -> Option<Graph> {
        self.graphs.remove(self.graphs.iter().position(|graph| graph.fits(commands))?)
    }

    pub fn keep_graph(&mut self, graph: Graph) {
        self.graphs.truncate(MAX_GRAPHS - 1);
        self.graphs.push_front(graph);
    }

    /// Whether commands that no graph fits should be captured. A capture costs more than launching them directly, so
    /// after the first it waits until cuBLAS is given the same addresses again.
    pub fn is_worth_capturing(&mut self, commands: &[Command]) -> bool {
        let addresses = hash_of(Vec::from_iter(commands.iter().filter_map(|command| match &command.action {
            Action::Gemm(call) => Some(call.addresses()),
            Action::Kernel(_) => None,
        })));
        let has_recurred = self.misses.contains(&addresses);
        self.misses.truncate(MAX_GRAPHS - 1);
        self.misses.push_front(addresses);
        has_recurred || self.graphs.is_empty()
    }
}

/// The least shift under which `shapes` matches itself, by the prefix function of Knuth, Morris and Pratt.
fn period(shapes: &[u64]) -> usize {
    // For each prefix, the length of the longest shorter prefix that is also its suffix.
    let mut borders = vec![0; shapes.len()];
    let mut border = 0;
    for (at, shape) in shapes.iter().enumerate().skip(1) {
        while border > 0 && shapes[border] != *shape {
            border = borders[border - 1];
        }
        border += usize::from(shapes[border] == *shape);
        borders[at] = border;
    }
    shapes.len() - border
}

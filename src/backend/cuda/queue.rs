//! Gives a stream's commands to the driver, directly or as graphs, and bounds the work in flight.
//!
//! Issued commands are counted in batches of about one work budget, each of which ends with a fence. Between ops, the
//! stream waits if too many batches are in flight.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, TryLockError};

use cudarc::driver::sys::{CUstream, CUstream_st};

use super::code::Code;
use super::command::Command;
use super::context::{Context, Raw};
use super::fence::Fence;
use super::graph::Graph;
use super::runs::{Place, Policy, Runs, Segment};
use crate::{Error, ErrorKind, Result};

/// Enough batches in flight that the GPU never waits for the host. Chosen by reasoning, as is the next constant.
const MAX_IN_FLIGHT: usize = 3;
/// The batches in flight must fit in the driver's queue of about a thousand commands, past which a launch blocks.
const MAX_BATCH_COMMANDS: usize = 128;

pub(super) struct Queue {
    context: &'static Context,
    stream: Raw<CUstream_st>,
    work_budget: u64,
    pub runs: Runs,
    /// The commands that the driver has not been given yet, and the sum of their work. Their ops have succeeded.
    held: Vec<Command>,
    held_work: u64,
    /// The commands and the work that have been issued in the current batch.
    batch: (usize, u64),
    /// The fences of the latest batches, oldest first.
    recent: VecDeque<Arc<Fence>>,
    /// The fence to wait for before more work is queued.
    pub overdue: Option<Arc<Fence>>,
}

impl Queue {
    pub fn new(context: &'static Context, stream: Raw<CUstream_st>, work_budget: u64, policy: Policy) -> Self {
        Self {
            context,
            stream,
            work_budget,
            runs: Runs::new(if context.driver.graphs.is_some() { policy } else { Policy::NEVER }),
            held: Vec::new(),
            held_work: 0,
            batch: (0, 0),
            recent: VecDeque::new(),
            overdue: None,
        }
    }

    /// See [`Stream::submit`](super::stream::Stream::submit). `waiting` is locked by any thread that waits for the
    /// whole stream.
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn submit(&mut self, command: Command, waiting: &Mutex<()>) -> Result<Code> {
        self.context.check_alive()?;
        let outcome = self.hold_or_issue(command, waiting);
        if !matches!(outcome, Ok(Code::SUCCESS)) {
            // Only commands that have succeeded before are ever held back, so a run with a failure is not remembered.
            self.runs.abandon();
        }
        outcome
    }

    fn hold_or_issue(&mut self, command: Command, waiting: &Mutex<()>) -> Result<Code> {
        let (context, stream) = (self.context, self.stream.0);
        let work = self.held_work.saturating_add(command.work);
        // A graph is one submission, so it keeps to the work budget too.
        let continues = |place: &Place| place.index == self.held.len() && work <= self.work_budget;
        let Some(place) = self.runs.advance(command.shape()).filter(continues) else {
            return self.issue(&command);
        };
        if !place.is_last {
            self.held.push(command);
            self.held_work = work;
            return Ok(Code::SUCCESS);
        }
        self.held.push(command);
        let launched = replay(context, stream, place.segment, &self.held, waiting);
        if let Ok(true) = launched {
            let commands = self.held.drain(..).len();
            self.held_work = 0;
            return self.count(commands, work).map(|()| Code::SUCCESS);
        }
        let last = self.held.pop();
        launched?;
        last.map_or(Ok(Code::SUCCESS), |command| self.issue(&command))
    }

    /// Launches a command directly, after those that are held.
    fn issue(&mut self, command: &Command) -> Result<Code> {
        self.flush()?;
        // SAFETY: the command was submitted to this stream.
        let code = self.context.with_current(|driver| unsafe { command.issue(driver, self.stream.0) })?;
        if code == Code::SUCCESS {
            self.count(1, command.work)?;
        }
        Ok(code)
    }

    /// Launches the held commands directly. If memory runs out, the rest stay held for the next attempt. Any other
    /// failure loses the device, since the command's op has already succeeded.
    fn flush(&mut self) -> Result<()> {
        if self.held.is_empty() {
            return Ok(());
        }
        let (mut issued, mut work) = (0, 0);
        let outcome = self.held.iter().try_for_each(|command| {
            // SAFETY: the command was submitted to this stream.
            self.context.call("a launch", |driver| unsafe { command.issue(driver, self.stream.0) })?;
            (issued, work) = (issued + 1, work + command.work);
            Ok(())
        });
        self.held.drain(..issued);
        self.held_work -= work;
        outcome.and(self.count(issued, work))
    }

    /// Gives the driver every command so far, for a transfer or a wait to follow.
    pub fn end_run(&mut self) -> Result<()> {
        self.runs.finish();
        self.flush()
    }

    pub fn discard(&mut self) {
        self.runs.clear();
        self.held.clear();
        self.held_work = 0;
    }

    /// Counts issued commands and their work, and ends the batch if it is full.
    pub fn count(&mut self, commands: usize, work: u64) -> Result<()> {
        self.batch = (self.batch.0 + commands, self.batch.1.saturating_add(work));
        if self.batch.0 < MAX_BATCH_COMMANDS && self.batch.1 < self.work_budget {
            return Ok(());
        }
        self.batch = (0, 0);
        // The command is already queued, and an error about a missing resource would make the device queue it again. So
        // if no fence can be made, we wait for the whole stream, and report only other errors.
        let unless_short = |fault: Error| match fault.kind() {
            ErrorKind::OutOfMemory | ErrorKind::DeviceUnavailable => Ok(()),
            _ => Err(fault),
        };
        let Err(fault) = self.end_batch() else { return Ok(()) };
        unless_short(fault)?;
        // SAFETY: the stream outlives its queue's use, and is not capturing.
        let wait = self.context.call("its work", |driver| unsafe { (driver.cuStreamSynchronize)(self.stream.0) });
        wait.or_else(unless_short)
    }

    fn end_batch(&mut self) -> Result<()> {
        // SAFETY: the stream outlives its queue's use, and is not capturing.
        let fence = unsafe { Fence::untimed(self.context)?.record(self.stream.0)? };
        // Windows holds commands back and submits many at once, under one watchdog timeout. A query submits them now.
        fence.is_complete()?;
        self.recent.push_back(fence);
        if self.recent.len() > MAX_IN_FLIGHT {
            self.overdue = self.recent.pop_front();
        }
        Ok(())
    }
}

/// Launches a segment's commands as one graph, or returns `false` and runs none of them.
fn replay(
    context: &'static Context,
    stream: CUstream,
    segment: &mut Segment,
    commands: &[Command],
    waiting: &Mutex<()>,
) -> Result<bool> {
    let Some(functions) = &context.driver.graphs else { return Ok(false) };
    let _current = context.bind()?;
    let graph = match segment.take_graph(commands) {
        // SAFETY: the context is current, and `take_graph` has checked that the graph fits.
        Some(mut graph) => unsafe { graph.update(commands) }.map(|()| graph),
        None if segment.is_worth_capturing(commands) => {
            let turn = waiting.try_lock();
            if matches!(turn, Err(TryLockError::WouldBlock)) {
                return Ok(false);
            }
            // SAFETY: the commands were submitted to this stream. Other threads use it only with its queue locked, or
            // `waiting`, and this thread has both.
            unsafe { Graph::capture(context, functions, stream, commands) }
        }
        None => return Ok(false),
    };
    let failure = match graph {
        // SAFETY: the context is current, and the graph holds exactly these commands.
        Ok(graph) => match unsafe { graph.launch(stream) } {
            code if code == Code::OUT_OF_MEMORY || code.is_capture() => code,
            code => {
                segment.keep_graph(graph);
                return context.check("a launch", code).map(|()| true);
            }
        },
        Err(code) => code,
    };
    // Nothing has run. If the device is lost, launching the commands directly finds that out.
    log::debug!("a graph of {} commands failed, so they are launched directly: {failure}", commands.len());
    segment.failures += 1;
    Ok(false)
}

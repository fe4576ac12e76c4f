//! A batch of recorded launches and copies, and its encoding as one wgpu submission.

use std::sync::Arc;

use super::driver::{Driver, Submission};
use super::ledger::{Ledger, Receipt};
use super::pipeline::Pipeline;
use super::speed::Workload;
use super::staging::{Staging, StagingPool};
use super::timestamps::TimestampSlot;
use super::uniforms::{self, SlotContent, Uniforms};
use crate::Result;
use crate::backend::Dispatch;
use crate::op::Limits;

/// A batch is submitted at this many commands: enough to amortise the cost of a submission, and few enough that the
/// device starts early. It has not been tuned on a GPU.
pub(super) const MAX_COMMANDS: usize = 128;
/// An idle device gets a small first batch, so that it works while the host records the rest. The limit doubles with
/// each submission in flight.
const MAX_COMMANDS_WHEN_IDLE: usize = 16;
/// A batch is also submitted once its copies reach this size, which bounds the staging memory in flight.
const MAX_STAGED_BYTES: u64 = 8 << 20;

enum Command {
    Launch(RecordedLaunch),
    Copy(BufferCopy),
}

impl Command {
    fn stamp(&self) -> Option<&TimestampSlot> {
        match self {
            Self::Launch(launch) => launch.stamp.as_ref(),
            Self::Copy(_) => None,
        }
    }
}

struct RecordedLaunch {
    pipeline: Arc<Pipeline>,
    group: wgpu::BindGroup,
    uniform_offset: u32,
    grid: [u32; 3],
    stamp: Option<TimestampSlot>,
}

/// `from` and `to` are each a buffer and an offset in bytes. The offsets and `bytes` are multiples of 4.
pub(super) struct BufferCopy {
    pub from: (wgpu::Buffer, u64),
    pub to: (wgpu::Buffer, u64),
    pub bytes: u64,
}

/// The commands since the last submission, and the `ledger` and `params` that carry over from one submission to the
/// next.
///
/// A method that fails has recorded nothing.
pub(super) struct Batch {
    ledger: Ledger,
    commands: Vec<Command>,
    /// How much of `Limits::work_budget` the commands use up.
    work: u64,
    /// The work of the launches whose pipelines are measured.
    workload: Workload,
    staged_bytes: u64,
    params: Uniforms,
    /// The staging buffer for new uniforms. The first launch that needs it takes it, so that submitting allocates
    /// nothing.
    params_staging: Option<Staging>,
    /// The staging buffers of this batch's uploads, each with the number of bytes used.
    uploads: Vec<(Staging, u64)>,
}

impl Batch {
    pub fn new(ledger: Ledger) -> Self {
        let (commands, uploads, params, workload) = Default::default();
        Self { ledger, commands, work: 0, workload, staged_bytes: 0, params, params_staging: None, uploads }
    }

    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    pub fn is_full(&self, work_budget: u64, submissions_in_flight: usize) -> bool {
        let most = (MAX_COMMANDS_WHEN_IDLE << submissions_in_flight).min(MAX_COMMANDS);
        self.commands.len() >= most || self.staged_bytes >= MAX_STAGED_BYTES || self.work >= work_budget
    }

    pub fn has_room(&self, uniform_bytes: u64, work: u64, work_budget: u64) -> bool {
        self.params.has_room(uniform_bytes) && self.work.saturating_add(work) <= work_budget
    }

    /// Counts a launch's share of the work budget.
    pub fn charge(&mut self, work: u64) {
        self.work = self.work.saturating_add(work);
    }

    pub fn take_workload(&mut self) -> Workload {
        std::mem::take(&mut self.workload)
    }

    pub fn launch(
        &mut self,
        driver: &Driver,
        pool: &StagingPool,
        pipeline: &Arc<Pipeline>,
        group: wgpu::BindGroup,
        dispatch: &Dispatch,
        stamp: Option<TimestampSlot>,
    ) -> Result<()> {
        let alignment = driver.limits.min_uniform_buffer_offset_alignment as usize;
        let content = SlotContent::new(dispatch.params, (pipeline.uniform_bytes as usize).next_multiple_of(alignment));
        let known = self.params.find(content);
        if known.is_none() && self.params_staging.is_none() {
            self.params_staging = Some(pool.take(driver, uniforms::BATCH_BYTES)?);
        }
        let uniform_offset = known.unwrap_or_else(|| self.params.add(content));
        if let Some(budget) = &pipeline.budget {
            self.workload.add(budget, dispatch.work);
        }
        self.commands.push(Command::Launch(RecordedLaunch {
            pipeline: Arc::clone(pipeline),
            group,
            uniform_offset,
            grid: dispatch.grid,
            stamp,
        }));
        Ok(())
    }

    /// Stages `data` and records its copy to `to`. `data` is not empty, and fits one staging buffer.
    pub fn upload(&mut self, driver: &Driver, pool: &StagingPool, data: &[u8], to: (wgpu::Buffer, u64)) -> Result<()> {
        let bytes = (data.len() as u64).next_multiple_of(4);
        let fits = |(staging, used): &(Staging, u64)| used + bytes <= staging.raw.size();
        let position = match self.uploads.iter().position(fits) {
            Some(position) => position,
            None => {
                self.uploads.push((pool.take(driver, bytes)?, 0));
                self.uploads.len() - 1
            }
        };
        let (staging, used) = &mut self.uploads[position];
        staging.put(driver, *used, data)?;
        let from = (staging.raw.clone(), *used);
        *used += bytes.next_multiple_of(wgpu::MAP_ALIGNMENT);
        self.copy(BufferCopy { from, to, bytes });
        Ok(())
    }

    pub fn copy(&mut self, copy: BufferCopy) {
        self.staged_bytes += copy.bytes;
        self.charge(copy_work(copy.bytes));
        self.commands.push(Command::Copy(copy));
    }

    /// Submits the commands, and returns the staging buffers to `pool`. The batch is left empty even on an error.
    pub fn submit(
        &mut self,
        driver: &Driver,
        pool: &StagingPool,
        uniforms: &wgpu::Buffer,
        receipt: Option<&mut Receipt>,
    ) -> Result<Submission> {
        log::trace!("submitting {} commands, of work {}", self.commands.len(), self.work);
        let submission = self.encode_and_submit(driver, uniforms, receipt);
        let uploads = self.uploads.drain(..).map(|(staging, _)| staging);
        let mut used = uploads.chain(self.params_staging.take()).peekable();
        let reuse = |mut staging: Staging| {
            staging.map(staging.raw.size());
            pool.give_back(staging);
        };
        let submission = submission.and_then(|number| match used.peek() {
            Some(_) => driver.guard(format_args!("cannot map a buffer"), || used.for_each(reuse)).map(|()| number),
            None => Ok(number),
        });
        self.commands.clear();
        self.params.mark_sent();
        (self.work, self.staged_bytes) = (0, 0);
        submission
    }

    fn encode_and_submit(
        &mut self,
        driver: &Driver,
        uniforms: &wgpu::Buffer,
        receipt: Option<&mut Receipt>,
    ) -> Result<Submission> {
        let (offset, params) = self.params.unsent();
        if let Some(staging) = &self.params_staging {
            staging.put(driver, 0, params)?;
        }
        let ledger = &mut self.ledger;
        driver.submit(|encoder| {
            ledger.begin_submission(encoder);
            if let Some(staging) = &self.params_staging {
                staging.raw.unmap();
                ledger.copies(encoder).copy_buffer_to_buffer(&staging.raw, 0, uniforms, offset, params.len() as u64);
            }
            for (staging, _) in &self.uploads {
                staging.raw.unmap();
            }
            // Timestamps are taken only at the ends of a pass, so a timed launch needs a pass of its own.
            let shares_a_pass =
                |command: &Command| matches!(command, Command::Launch(RecordedLaunch { stamp: None, .. }));
            for run in self.commands.chunk_by(|a, b| shares_a_pass(a) && shares_a_pass(b)) {
                if let [Command::Copy(BufferCopy { from, to, bytes })] = run {
                    ledger.copies(encoder).copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *bytes);
                } else {
                    let timestamps = run.first().and_then(Command::stamp).map(TimestampSlot::writes);
                    ledger.pass(encoder, timestamps, |pass| encode_launches(pass, run));
                }
            }
            for stamp in self.commands.iter().filter_map(Command::stamp) {
                stamp.resolve(ledger.copies(encoder));
            }
            ledger.end_submission(encoder, receipt);
        })
    }
}

pub(super) fn copy_work(bytes: u64) -> u64 {
    bytes.div_ceil(4) * Limits::ELEMENT_WORK
}

fn encode_launches(pass: &mut wgpu::ComputePass, run: &[Command]) {
    for command in run {
        if let Command::Launch(launch) = command {
            let [x, y, z] = launch.grid;
            pass.set_pipeline(&launch.pipeline.raw);
            pass.set_bind_group(0, &launch.group, &[launch.uniform_offset]);
            pass.dispatch_workgroups(x, y, z);
        }
    }
}

//! Implements [`Clock`] with a pair of timestamp queries around each dispatch, while a trace is taken.

use std::thread::{self, ThreadId};
use std::time::Duration;

use wgpu::BufferUsages;

use super::Wgpu;
use super::batch::MAX_COMMANDS;
use super::driver::Driver;
use crate::Result;
use crate::backend::clock::{Clock, Lap};
use crate::sync::lock;

/// The stride of the resolved laps. Two timestamps take 16 bytes, but wgpu resolves queries only to aligned offsets.
const LAP_BYTES: u64 = wgpu::QUERY_RESOLVE_BUFFER_ALIGNMENT;
const PAGE_LAPS: usize = 512;

pub(super) struct Timestamps {
    /// Two queries for each dispatch of one batch. Every batch reuses this set, since Metal allows few query sets.
    queries: wgpu::QuerySet,
    /// The buffers that the queries are resolved into, each with room for [`PAGE_LAPS`] laps.
    pages: Vec<wgpu::Buffer>,
    /// The thread that launched each lap.
    threads: Vec<ThreadId>,
}

/// The two queries of one dispatch, and the place that they are resolved to.
pub(super) struct TimestampSlot {
    queries: wgpu::QuerySet,
    first_query: u32,
    page: wgpu::Buffer,
    offset: u64,
}

impl Timestamps {
    /// The slot for the next lap. The lap counts only once [`Self::commit`] is called, since its launch may still fail.
    pub fn next(&mut self, driver: &Driver) -> Result<TimestampSlot> {
        let lap = self.threads.len();
        if lap / PAGE_LAPS == self.pages.len() {
            let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
            self.pages.push(driver.buffer(PAGE_LAPS as u64 * LAP_BYTES, usage)?);
        }
        Ok(TimestampSlot {
            queries: self.queries.clone(),
            first_query: (lap % MAX_COMMANDS * 2) as u32,
            page: self.pages[lap / PAGE_LAPS].clone(),
            offset: (lap % PAGE_LAPS) as u64 * LAP_BYTES,
        })
    }

    pub fn commit(&mut self) {
        self.threads.push(thread::current().id());
    }
}

impl TimestampSlot {
    pub fn writes(&self) -> wgpu::ComputePassTimestampWrites<'_> {
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(self.first_query),
            end_of_pass_write_index: Some(self.first_query + 1),
        }
    }

    pub fn resolve(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.resolve_query_set(&self.queries, self.first_query..self.first_query + 2, &self.page, self.offset);
    }
}

impl Clock for Wgpu {
    fn start(&self) -> Result<()> {
        let set =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 * MAX_COMMANDS as u32 };
        let make = || self.driver.device.create_query_set(&set);
        let queries = self.driver.guard(format_args!("trace: cannot make timestamp queries"), make)?;
        self.queue()?.timestamps = Some(Timestamps { queries, pages: Vec::new(), threads: Vec::new() });
        Ok(())
    }

    fn stop(&self) {
        lock(&self.queue).timestamps = None;
    }

    fn laps(&self) -> usize {
        lock(&self.queue).timestamps.as_ref().map_or(0, |timestamps| timestamps.threads.len())
    }

    fn read(&self) -> Result<Vec<Lap>> {
        let mut queue = self.queue()?;
        // A batch resolves its timestamps after all its commands, so the copies below must go in a later one.
        self.flush(&mut queue)?;
        let so_far = queue.timestamps.as_ref().map(|it| (it.pages.clone(), it.threads.clone()));
        drop(queue);
        let (pages, threads) = so_far.unwrap_or_default();
        let mut ticks = Vec::new();
        for (page, threads) in pages.iter().zip(threads.chunks(PAGE_LAPS)) {
            let mut laps = vec![[0_u64; LAP_BYTES as usize / 8]; threads.len()];
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut laps);
            self.download(page, 0..bytes.len() as u64)?.finish(bytes)?;
            ticks.extend(laps.iter().map(|lap| [lap[0], lap[1]]));
        }
        // Subtracting the first timestamp keeps the nanoseconds small enough for an f64 to hold exactly.
        let origin = ticks.first().map_or(0, |&[start, _]| start);
        let nanoseconds_a_tick = f64::from(self.driver.timestamp_period());
        let time = |tick: u64| Duration::from_nanos((tick.saturating_sub(origin) as f64 * nanoseconds_a_tick) as u64);
        let lap = |(thread, [start, end]): (_, [u64; 2])| Lap { thread, span: time(start)..time(end) };
        Ok(threads.into_iter().zip(ticks).map(lap).collect())
    }
}

//! The device's clock: timestamp queries around each dispatch, while a trace is taken.

use std::thread::{self, ThreadId};
use std::time::Duration;

use wgpu::BufferUsages;

use super::Wgpu;
use super::batch::MAX_COMMANDS;
use super::driver::Driver;
use crate::Result;
use crate::backend::clock::{Clock, Lap};
use crate::sync::lock;

/// A lap's two timestamps take 16 bytes, but can only be resolved to such an offset.
const LAP_BYTES: u64 = wgpu::QUERY_RESOLVE_BUFFER_ALIGNMENT;
const PAGE_LAPS: usize = 512;

pub(super) struct Timestamps {
    /// Two for each dispatch of one batch. Every batch uses them again, since Metal allows few sets.
    queries: wgpu::QuerySet,
    /// Where the queries are resolved to.
    pages: Vec<wgpu::Buffer>,
    /// One for each lap.
    threads: Vec<ThreadId>,
}

/// Where one dispatch's timestamps go.
pub(super) struct Stamp {
    queries: wgpu::QuerySet,
    first_query: u32,
    page: wgpu::Buffer,
    offset: u64,
}

impl Timestamps {
    /// The place for the next lap, which counts once [`Self::commit`] is called.
    pub fn next(&mut self, driver: &Driver) -> Result<Stamp> {
        let lap = self.threads.len();
        if lap / PAGE_LAPS == self.pages.len() {
            let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
            self.pages.push(driver.buffer(PAGE_LAPS as u64 * LAP_BYTES, usage)?);
        }
        Ok(Stamp {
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

impl Stamp {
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
        let so_far = self.queue()?.timestamps.as_ref().map(|it| (it.pages.clone(), it.threads.clone()));
        let (pages, threads) = so_far.unwrap_or_default();
        let mut ticks = Vec::new();
        for (page, threads) in pages.iter().zip(threads.chunks(PAGE_LAPS)) {
            let mut laps = vec![[0_u64; LAP_BYTES as usize / 8]; threads.len()];
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut laps);
            self.download(page, 0..bytes.len() as u64)?.finish(bytes)?;
            ticks.extend(laps.iter().map(|lap| [lap[0], lap[1]]));
        }
        // Counting from the first keeps the nanoseconds within what an f64 holds exactly.
        let origin = ticks.first().map_or(0, |&[start, _]| start);
        let nanoseconds_a_tick = f64::from(self.driver.timestamp_period());
        let time = |tick: u64| Duration::from_nanos((tick.saturating_sub(origin) as f64 * nanoseconds_a_tick) as u64);
        let lap = |(thread, [start, end]): (_, [u64; 2])| Lap { thread, span: time(start)..time(end) };
        Ok(threads.into_iter().zip(ticks).map(lap).collect())
    }
}

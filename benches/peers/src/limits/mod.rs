//! Measures the machine's roofline limits for a case: the time that its arithmetic alone, or its memory traffic alone,
//! would take. The benchmark runs this like one more library.

mod loops;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use protocol::{Request, Result, Way};

pub use loops::instruction_set;
use loops::{Line, Loop};

/// Linux backs aligned runs of this size with huge pages, on request.
const HUGE_PAGE: usize = 2 << 20;
/// Offsets a copy's target from its source by half a 4 KiB page. This avoids 4K aliasing, in which a load stalls behind
/// a recent store whose address has the same low bits.
const GAP_LINES: usize = 32;

pub fn load(request: &Request) -> Result<Vec<Way>> {
    let Ok(kind) = request.text("limit/kind") else {
        return Ok(Vec::new());
    };
    let amount = request.number("limit/amount")? / rayon::current_num_threads();
    let (loops, lines) = match kind {
        "fma" => (vec![("fma", Loop::Fma { operations: amount })], 0),
        "read" => (vec![("1 stream", Loop::Read), ("4 streams", Loop::ReadStreams)], amount / size_of::<Line>()),
        _ => {
            let copies = vec![("loop", Loop::Copy), ("memcpy", Loop::Memcpy), ("streaming", Loop::CopyStreaming)];
            (copies, amount / size_of::<Line>() / 2)
        }
    };
    let target_lines = if kind == "copy" { lines } else { 0 };
    let buffers = Arc::new(rayon::broadcast(|_| Mutex::new(ThreadBuffer::new(lines, target_lines))));
    let way = |(name, work): (&str, Loop)| {
        let buffers = buffers.clone();
        let sample = Box::new(move |count| sample(&buffers, work, count));
        Way { name: name.into(), sample, result: Box::new(|| Err("a limit has no result".into())) }
    };
    Ok(loops.into_iter().map(way).collect())
}

/// Runs the loop on all threads at once. Their rates are added, as if the work had been balanced perfectly.
fn sample(buffers: &[Mutex<ThreadBuffer>], work: Loop, count: u32) -> Result<Duration> {
    let ready = AtomicUsize::new(0);
    let rates = rayon::broadcast(|thread| {
        let mut buffer = buffers[thread.index()].lock().ok()?;
        let (source, target) = buffer.source_and_target();
        ready.fetch_add(1, Ordering::Relaxed);
        while ready.load(Ordering::Relaxed) < buffers.len() {
            std::thread::yield_now();
        }
        let start = Instant::now();
        (0..count).for_each(|_| work.run(source, target));
        Some(start.elapsed().as_secs_f64().recip())
    });
    let rate = rates.into_iter().sum::<Option<f64>>().ok_or("a thread failed")?;
    Ok(Duration::try_from_secs_f64(buffers.len() as f64 / rate)?)
}

/// One thread's memory.
struct ThreadBuffer {
    memory: Vec<Line>,
    source: std::ops::Range<usize>,
    target: std::ops::Range<usize>,
}

impl ThreadBuffer {
    fn new(source_lines: usize, target_lines: usize) -> Self {
        let page_lines = HUGE_PAGE / size_of::<Line>();
        let target_start = source_lines.next_multiple_of(2 * GAP_LINES) + GAP_LINES;
        let lines = (target_start + target_lines).next_multiple_of(page_lines);
        let mut memory = Vec::<Line>::with_capacity(lines + page_lines);
        let start = memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE / size_of::<Line>();
        loops::prefer_huge_pages(&mut memory.spare_capacity_mut()[start..][..lines]);
        memory.resize(start + lines, Line([1.0; 16]));
        let target_start = start + target_start;
        Self { memory, source: start..start + source_lines, target: target_start..target_start + target_lines }
    }

    fn source_and_target(&mut self) -> (&[Line], &mut [Line]) {
        let (front, back) = self.memory.split_at_mut(self.target.start);
        (&front[self.source.clone()], &mut back[..self.target.len()])
    }
}

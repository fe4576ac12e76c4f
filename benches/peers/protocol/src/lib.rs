//! The Rust workers' side of the benchmark's protocol. `benchmark/workers.py` is the other side.
//!
//! A worker prints a greeting, and then answers each line of JSON on stdin with one on stdout. A request's `do` is:
//!
//! - `load`: prepare a job, and reply with the names of its ways;
//! - `result`: run one way, and write its result to a file as raw F32 values;
//! - `time`: warm one way up and time it, and reply with its median and mean.
//!
//! A request that fails is answered with `{"error": MESSAGE}`.

use std::io::{Write, stdin, stdout};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MIN_SAMPLES: usize = 2;

/// One variant of a job in a library, such as a memory layout or a fused form.
pub struct Way {
    pub name: String,
    /// Does the work the given number of times, and returns the measured time.
    pub sample: Box<dyn Fn(u32) -> Result<Duration>>,
    pub result: Box<dyn Fn() -> Result<Vec<f32>>>,
}

impl Way {
    /// `work` returns once its result is finished, and `read` gives that result's numbers in row-major order.
    pub fn new<T>(
        name: &str,
        work: impl Fn() -> Result<T> + 'static,
        read: impl Fn(T) -> Result<Vec<f32>> + 'static,
    ) -> Self {
        let work = std::rc::Rc::new(work);
        let timed = work.clone();
        let sample = move |count| {
            let start = Instant::now();
            for _ in 0..count {
                std::hint::black_box(timed()?);
            }
            Ok(start.elapsed())
        };
        Self { name: name.into(), sample: Box::new(sample), result: Box::new(move || read(work()?)) }
    }

    /// Warms up for a quarter of `length`, and then samples for `length`. Work that takes less than `min_sample` is
    /// repeated within a sample.
    fn time(&self, length: Duration, min_sample: Duration) -> Result<Value> {
        let (mut count, start) = (1, Instant::now());
        loop {
            if (self.sample)(count)? < min_sample {
                count *= 2;
            } else if start.elapsed() > length / 4 {
                break;
            }
        }
        let (mut samples, start) = (Vec::new(), Instant::now());
        while samples.len() < MIN_SAMPLES || start.elapsed() < length {
            samples.push((self.sample)(count)?.as_secs_f64() * 1e3 / f64::from(count));
        }
        samples.sort_by(f64::total_cmp);
        let median = samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2]);
        Ok(json!({ "median_ms": median, "mean_ms": samples.iter().sum::<f64>() / samples.len() as f64 }))
    }
}

pub struct Request(pub Value);

impl Request {
    /// The string at `key`, which may be a path such as `inputs/x`.
    pub fn text(&self, key: &str) -> Result<&str> {
        self.field(key, Value::as_str)
    }

    /// The path of an input's `.npy` file.
    pub fn input(&self, name: &str) -> Result<&str> {
        self.text(&format!("inputs/{name}"))
    }

    pub fn setting(&self, name: &str) -> Result<usize> {
        self.number(&format!("settings/{name}"))
    }

    pub fn number(&self, key: &str) -> Result<usize> {
        Ok(self.field(key, Value::as_u64)?.try_into()?)
    }

    pub fn field<'a, T>(&'a self, key: &str, read: fn(&'a Value) -> Option<T>) -> Result<T> {
        let value = self.0.pointer(&format!("/{key}")).and_then(read);
        value.ok_or_else(|| format!("the request has no usable `{key}`").into())
    }
}

/// Answers requests until stdin ends. `load` gives the ways to do a job, which may be none.
pub fn serve(version: &str, device: &str, load: impl Fn(&Request) -> Result<Vec<Way>>) -> Result<()> {
    greet_and_serve(&json!({ "version": version, "device": device }), load)
}

/// As [`serve`], with a greeting that may say more than the version and the device.
pub fn greet_and_serve(greeting: &Value, load: impl Fn(&Request) -> Result<Vec<Way>>) -> Result<()> {
    writeln!(stdout(), "{greeting}")?;
    let mut ways = Vec::new();
    for line in stdin().lines() {
        let reply = answer(&Request(serde_json::from_str(&line?)?), &mut ways, &load);
        writeln!(stdout(), "{}", reply.unwrap_or_else(|error| json!({ "error": error.to_string() })))?;
    }
    Ok(())
}

fn answer(request: &Request, ways: &mut Vec<Way>, load: impl Fn(&Request) -> Result<Vec<Way>>) -> Result<Value> {
    let task = request.text("do")?;
    if task == "load" {
        ways.clear();
        *ways = load(request)?;
        return Ok(json!({ "ways": ways.iter().map(|way| &way.name).collect::<Vec<_>>() }));
    }
    let name = request.text("way")?;
    let way = ways.iter().find(|way| way.name == name).ok_or_else(|| format!("there is no way `{name}`"))?;
    if task == "time" {
        let duration = |key| -> Result<_> { Ok(Duration::try_from_secs_f64(request.field(key, Value::as_f64)?)?) };
        return way.time(duration("seconds")?, duration("min_sample_seconds")?);
    }
    let bytes: Vec<u8> = (way.result)()?.into_iter().flat_map(f32::to_ne_bytes).collect();
    std::fs::write(request.text("file")?, bytes)?;
    Ok(json!({}))
}

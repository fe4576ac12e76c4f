//! What each ordinary kernel must give, in plain Rust. An f64 holds every input and output exactly.

/// The values that are right for one element.
pub type Range = std::ops::RangeInclusive<f64>;

pub const DT: f32 = 0.01;
pub const SOFTENING: f32 = 0.01;
pub const SEED: u32 = 42;
const EPSILON: f64 = f32::EPSILON as f64;

fn around(value: f64, error: f64) -> Range {
    value - error..=value + error
}

fn exactly(values: impl IntoIterator<Item = u32>) -> Vec<Range> {
    values.into_iter().map(|value| around(value.into(), 0.0)).collect()
}

pub fn histogram(values: &[f64], _: usize) -> Vec<Range> {
    let mut bins = [0; 256];
    values.iter().for_each(|value| bins[(value * 256.0) as usize] += 1);
    exactly(bins)
}

pub fn prefix_sum(values: &[f64], _: usize) -> Vec<Range> {
    exactly(values.iter().scan(0_u32, |sum, &value| Some(std::mem::replace(sum, sum.wrapping_add(value as u32)))))
}

pub fn sort(keys: &[f64], _: usize) -> Vec<Range> {
    let mut keys: Vec<u32> = keys.iter().map(|&key| key as u32).collect();
    keys.sort_unstable();
    exactly(keys)
}

/// A body is its position, mass and velocity, and a word of padding that the result leaves out.
pub fn n_body(bodies: &[f64], count: usize) -> Vec<Range> {
    let dt = f64::from(DT);
    let step = |body: &[f64]| {
        let (mut velocity, mut magnitude) = ([body[4], body[5], body[6]], 1.0);
        for other in bodies.chunks(8) {
            let offset = [0, 1, 2].map(|axis| other[axis] - body[axis]);
            let squared = offset.iter().map(|part| part * part).sum::<f64>() + f64::from(SOFTENING);
            (0..3).for_each(|axis| velocity[axis] += dt * offset[axis] * other[3] / squared.powf(1.5));
            magnitude += dt * other[3] / squared;
        }
        // Each term has a few roundings, and those of the sum add up as a random walk does.
        let error = magnitude * EPSILON * (8.0 + (count as f64).sqrt());
        let position = [0, 1, 2].map(|axis| around(body[axis] + velocity[axis] * dt, error * dt + 2.0 * EPSILON));
        position.into_iter().chain([around(body[3], 0.0)]).chain(velocity.map(|part| around(part, error)))
    };
    bodies.chunks(8).flat_map(step).collect()
}

/// The corner and a pixel's width. They have so few bits that every pixel's point is exact.
pub fn view(side: usize) -> [f32; 3] {
    [-2.25, -1.5, (3.0 * 65_536.0 / side as f32).floor() / 65_536.0]
}

/// WGSL lets a device fuse a multiply and an add, and on the set's edge one rounding changes the count. So this
/// follows a bound on the orbit's error, and gives one count unless an escape is within that bound.
pub fn mandelbrot(_: &[f64], side: usize) -> Vec<Range> {
    let [left, top, pixel] = view(side).map(f64::from);
    let steps = |at: usize| {
        let c = (left + (at % side) as f64 * pixel, top + (at / side) as f64 * pixel);
        let (mut z, mut error, mut earliest) = ((0.0_f64, 0.0_f64), 0.0, 256);
        for step in 0..256 {
            let (size, doubt) = (z.0.hypot(z.1), error + 4.0 * EPSILON);
            if size + doubt > 2.0 {
                earliest = earliest.min(step);
            }
            if size - doubt > 2.0 {
                return f64::from(earliest)..=f64::from(step);
            }
            error = (2.0 * size + error) * error + 2.0 * EPSILON * (size * size + c.0.hypot(c.1));
            z = (z.0 * z.0 - z.1 * z.1 + c.0, 2.0 * z.0 * z.1 + c.1);
        }
        f64::from(earliest)..=256.0
    };
    let counts: Vec<Range> = (0..side * side).map(steps).collect();
    let doubtful = counts.iter().filter(|count| count.start() != count.end()).count();
    assert!(doubtful * 50 < counts.len(), "{doubtful} pixels have more than one right count");
    counts
}

pub fn blur(image: &[f64], side: usize) -> Vec<Range> {
    let taps = |centre: usize| {
        let weights = [1.0, 4.0, 6.0, 4.0, 1.0].into_iter().enumerate();
        weights.map(move |(k, weight)| ((centre + k).saturating_sub(2).min(side - 1), weight / 16.0))
    };
    let pixel = |at: usize| {
        let row = |y: usize| taps(at % side).map(|(x, weight)| weight * image[y * side + x]).sum::<f64>();
        around(taps(at / side).map(|(y, weight)| weight * row(y)).sum(), 13.0 * EPSILON)
    };
    (0..side * side).map(pixel).collect()
}

pub fn hash(records: &[f64], _: usize) -> Vec<Range> {
    exactly(records.chunks(8).map(|record| {
        let absorb = |state: u32, &word: &f64| {
            let mixed = (word as u32).wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
            (state ^ mixed).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
        };
        let mut hash = record.iter().fold(SEED, absorb) ^ 32;
        hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
        hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        hash ^ hash >> 16
    }))
}

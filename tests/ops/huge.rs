//! Tests each shader on work that needs more than 65,535 workgroups. That is the most that one grid axis may have, so
//! the launch must be folded over a second axis.
//!
//! No host reference is fast enough at this size. Instead the input repeats a small block along its first axis, and the
//! result must repeat the op's result for that block, which the other tests cover.

use test_support::{Outcome, Suite, Target, fail, is_full_run, tests_on};
use wgtensor::{Attention, Conv, DType, PadMode, Pool, Resize, Result, Rope, Tensor};

use crate::kit::{Rng, ones, vector};

/// The number of rows in the block. It is a prime, so that a misplaced workgroup almost surely reads different values.
const PERIOD: usize = 251;
/// Enough rows to exceed 65,535 workgroups, whether a shader uses a workgroup per row or per 256 elements of such rows.
const ROWS: usize = 65_600;

/// A name, the input's shape, and an op that treats each index of the first axis on its own.
type HugeCase = (&'static str, &'static [usize], fn(&Tensor) -> Result<Tensor>);

#[rustfmt::skip]
const HUGE: &[HugeCase] = &[
    ("strided_elementwise", &[ROWS, 257], |x| x.flip(1)?.add(x)),
    ("packed_elementwise", &[ROWS, 1], |x| x.cast(DType::I8)?.broadcast_to([x.shape()[0], 1027])?.add(1)?.eval()?.narrow(1, 1020, 7)),
    ("transpose", &[ROWS, 17, 16], |x| x.transpose(1, 2)?.contiguous()),
    ("sum_of_rows", &[ROWS, 257], |x| x.sum(1)),
    ("sum_of_columns", &[ROWS, 1, 257], |x| x.broadcast_to([x.shape()[0], 2, 257])?.sum(1)),
    ("argmax", &[ROWS, 257], |x| x.argmax(1)),
    ("cumsum", &[ROWS, 257], |x| x.cumsum(1)),
    ("sort", &[ROWS, 9], |x| Ok(x.sort(1, false)?.1)),
    ("topk", &[ROWS, 9], |x| Ok(x.topk(2, 1)?.1)),
    ("index_select", &[ROWS, 5], |x| x.index_select(1, &vector(&Vec::from_iter((0..257).map(|i| i % 5)), x.device())?)),
    ("gather", &[ROWS, 257], |x| x.gather(1, &x.cast(DType::I32)?)),
    ("scatter", &[ROWS * 128, 2], |x| x.scatter(1, &x.gt(0)?.cast(DType::I32)?, x)),
    ("scatter_add", &[ROWS, 257], |x| x.scatter_add(1, &x.narrow(1, 0, 3)?.cast(DType::I32)?, x)),
    ("concat", &[ROWS, 257], |x| Tensor::concat(&[x, &x.narrow(1, 0, 1)?], 1)),
    ("pad", &[ROWS, 250], |x| x.pad(&[(0, 0), (3, 4)], PadMode::Reflect)),
    ("tril", &[ROWS, 16, 17], |x| x.tril(0)),
    ("batched_matmul", &[ROWS, 9, 9], |x| x.matmul(x)),
    ("tall_matmul", &[ROWS * 128, 2], |x| x.matmul(&Tensor::from_vec(vec![1.0_f32, 2.0, 3.0, 4.0], [2, 2], x.device())?)),
    ("conv", &[ROWS, 2, 12, 12], |x| x.conv2d(&ones(&[2, 2, 1, 2], x.device())?, None, Conv::default())),
    ("depthwise_conv", &[ROWS, 2, 12, 12], |x| x.conv2d(&ones(&[2, 1, 1, 2], x.device())?, None, Conv::default().groups(2))),
    ("conv_transpose", &[ROWS, 1, 129], |x| x.conv_transpose1d(&ones(&[1, 1, 2], x.device())?, None, Conv::default().stride(2))),
    ("max_pool", &[ROWS, 1, 16, 18], |x| x.max_pool2d(Pool::new([1, 2]).stride(1))),
    ("resize", &[ROWS, 1, 3, 3], |x| x.resize([16, 17], Resize::bilinear())),
    ("softmax", &[ROWS, 257], |x| x.softmax(1)),
    ("layer_norm", &[ROWS, 257], |x| x.layer_norm(&ones(&[257], x.device())?, None, 1e-5)),
    ("rope", &[ROWS, 1, 1, 510], |x| ones(&[1, 255], x.device()).and_then(|table| x.rope(&table, &table, Rope::Halves))),
    ("attention", &[ROWS, 1, 2, 4], |x| x.attention(x, x, Attention::default())),
];

pub fn register(suite: &mut Suite) {
    let targets = if is_full_run() { &Target::ALL[..] } else { &[Target::Cpu, Target::VulkanPortable] };
    for row in HUGE {
        suite.test_on(&format!("huge::{}_reaches_every_row", row.0), targets, |target| check(row, target));
    }
    tests_on!(suite, targets; constructors_fill_every_element);
}

fn check(&(_, shape, op): &HugeCase, target: Target) -> Outcome {
    let (device, mut rng) = (target.open()?, Rng::seeded("huge"));
    let width: usize = shape[1..].iter().product();
    let block: Vec<f32> = (0..PERIOD * width).map(|_| rng.below(41) as f32 - 20.0).collect();
    let run = |rows: usize| {
        let values: Vec<f32> = block.iter().copied().cycle().take(rows * width).collect();
        let x = Tensor::from_vec(values, [&[rows], &shape[1..]].concat(), &device)?;
        op(&x)?.eval()?.cast(DType::F32)?.to_vec::<f32>()
    };
    let (expected, actual) = (run(PERIOD)?, run(shape[0])?);
    assert_eq!(actual.len() * PERIOD, expected.len() * shape[0]);
    assert_eq!(device.stats().fallbacks, 0);
    let agrees = |(a, e): (&f32, &f32)| (a - e).abs() <= 1e-5 * (1.0 + e.abs());
    match actual.iter().zip(expected.iter().cycle()).position(|pair| !agrees(pair)) {
        Some(i) => fail(format!("element {i} is {}, not {}", actual[i], expected[i % expected.len()])),
        None => Ok(()),
    }
}

fn constructors_fill_every_element(target: Target) -> Outcome {
    let (device, len) = (target.open()?, ROWS * 257);
    let counted = Tensor::arange(0, len, 1, DType::U32, &device)?.to_vec::<u32>()?;
    assert!(counted.into_iter().eq(0..len as u32));
    let bytes = Tensor::full([4 * len + 1], 7, DType::U8, &device)?.to_vec::<u8>()?;
    assert!(bytes.len() == 4 * len + 1 && bytes.iter().all(|&byte| byte == 7));
    let random = Tensor::rand([len], 1, &device)?.to_vec::<f32>()?;
    let is_uniform = |run: &[f32]| (run.iter().sum::<f32>() / run.len() as f32 - 0.5).abs() < 0.05;
    assert!(random.chunks_exact(ROWS / 16).all(is_uniform));
    assert_eq!(device.stats().fallbacks, 0);
    Ok(())
}

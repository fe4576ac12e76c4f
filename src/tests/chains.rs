//! Compares the CPU's tuned path for chains with the interpreted shader, bit for bit, with each instruction set.

use ndarray::s;

use super::test_device::TestDevice;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::backend::cpu::{Cpu, Mode};
use crate::{DType, Device, Result, Tensor};

/// Asserts that `work` gives the same bits both ways, and that the tuned path took its last launch.
fn compare(name: &str, work: impl Fn(&Device) -> Result<Tensor>) {
    thread_local! {
        static DEVICES: Vec<(Isa, [Device; 2])> = Vec::from_iter(Isa::available().map(|isa| {
            let tuned = Cpu::new(Threads::with_count(3).unwrap(), Mode::Tuned).with_isa(isa);
            (isa, [Device::with_backend(Box::new(tuned)), TestDevice::interpreting(isa).open()])
        }));
    }
    for (isa, [tuned, interpreting]) in DEVICES.with(Vec::clone) {
        let (actual, trace) = tuned.trace(|| work(&tuned)?.eval()).unwrap();
        let last = trace.events.last().unwrap();
        assert!(last.tuned, "{isa:?}: {name} was declined: {trace}");
        let bits = |tensor: Tensor| {
            let values = tensor.to_scalars().unwrap().map(|value| value.to_f64());
            Vec::from_iter(values.map(|value| if value.is_nan() { u64::MAX } else { value.to_bits() }))
        };
        let (actual, expected) = (bits(actual), bits(work(&interpreting).unwrap()));
        let wrong = actual.iter().zip(&expected).position(|(actual, expected)| actual != expected);
        assert_eq!((wrong, actual.len()), (None, expected.len()), "{isa:?}: {name}");
    }
}

/// Two operands that pair every awkward value with every other.
fn awkward(dtype: DType, device: &Device) -> Result<[Tensor; 2]> {
    let sizes = [0.0, 1e-45, 3e-6, 0.3, 0.5, 1.0, 1.5, 2.5, 8.1, 90.0, 65_519.0, 3e38, f32::INFINITY, f32::NAN];
    let values = Vec::from_iter(sizes.into_iter().flat_map(|size| [size, -size]));
    let column = Tensor::from_slice(&values, [values.len(), 1], device)?.cast(dtype)?.eval()?;
    Ok([column.transpose(0, 1)?, column])
}

#[test]
fn each_operation_gives_the_shaders_bits_with_either_operand_in_the_accumulator() {
    let unary = "neg abs relu sqrt rsqrt recip floor ceil trunc round is_nan is_inf exp tanh erf gelu gelu_tanh silu sigmoid log sin";
    let binary = "add sub mul div minimum maximum leaky_relu lt le gt ge eq ne";
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for op in unary.split(' ') {
            compare(op, |device| awkward(dtype, device).and_then(|[x, y]| x.mul(y)?.apply(op, &[])));
        }
        for exponent in 2..=4 {
            compare("pow", |device| awkward(dtype, device).and_then(|[x, y]| x.mul(y)?.pow(exponent)));
        }
        for op in binary.split(' ') {
            compare(op, |device| {
                let [x, y] = awkward(dtype, device)?;
                x.apply(op, &[y.into()])
            });
            compare(op, |device| {
                let [x, y] = awkward(dtype, device)?;
                x.apply(op, &[y.broadcast_to([y.len(); 2])?.neg()?.into()])
            });
        }
    }
}

#[test]
fn shared_values_conditions_and_casts_give_the_shaders_bits() {
    type Case = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let cases: [Case; 13] = [
        |x, y| x.add(y).and_then(|sum| sum.sigmoid()?.mul(&sum)?.sub(sum.mul(&sum)?)),
        |x, y| x.mul(y)?.clamp(x.add(y)?, x.sub(y)?),
        |x, y| x.lt(y)?.where_cond(x.mul(y)?, x.div(y)?),
        |x, y| x.lt(y)?.and(x.ge(y)?.not()?)?.xor(x.eq(y)?.or(false)?)?.ne(true)?.eq(x.gt(y)?),
        |x, y| x.add(y)?.cast(DType::F16)?.cast(DType::BF16)?.mul(1.1)?.cast(DType::F32),
        |x, y| x.mul(y)?.cast(DType::Bool)?.cast(DType::F16)?.add(1),
        |x, y| x.cast(DType::I32)?.eval()?.broadcast_to([y.len(); 2])?.cast(DType::F32)?.add(y),
        |x, y| x.cast(DType::U32)?.eval()?.broadcast_to([y.len(); 2])?.cast(DType::F32)?.add(y),
        |x, y| x.cast(DType::U8)?.eval()?.broadcast_to([y.len(); 2])?.cast(DType::F32)?.add(y),
        |x, y| x.cast(DType::I8)?.eval()?.broadcast_to([y.len(); 2])?.cast(DType::F16)?.add(y.cast(DType::F16)?),
        |x, y| x.lt(y)?.eval()?.not()?.where_cond(x, y),
        |x, y| x.mul(y)?.cast(DType::U8),
        |x, y| x.mul(y)?.round()?.cast(DType::I8),
    ];
    for (number, case) in cases.into_iter().enumerate() {
        compare(&format!("case {number}"), |device| awkward(DType::F32, device).and_then(|[x, y]| case(&x, &y)));
    }
}

#[test]
fn every_kind_of_row_reaches_the_right_elements() {
    for (rows, columns) in [(1, 1), (1, 127), (40, 3), (23, 49), (9, 128), (5, 257), (70, 512), (3, 1030)] {
        for dtype in [DType::F32, DType::F16] {
            let chain = |device: &Device| {
                let whole = Tensor::rand([2, rows, 2 * columns], 1, device)?.cast(dtype)?.eval()?;
                let (half, flat) = (whole.narrow(2, 1, columns)?, whole.reshape([crate::INFER])?);
                let others = [
                    whole.slice(s![.., ..;-1, ..;2])?,
                    flat.narrow(0, 1, columns)?,
                    flat.narrow(0, 0, rows)?.unsqueeze(1)?,
                    flat.narrow(0, 0, rows * columns)?.reshape([columns, rows])?.transpose(0, 1)?,
                    flat.narrow(0, 3, 1)?,
                ];
                others.iter().try_fold(half, |sum, other| sum.mul(0.5)?.add(other))
            };
            let name = format!("{dtype} {rows} by {columns}");
            compare(&name, chain);
            compare(&name, |device| {
                let mut target = Tensor::zeros([2, rows + 1, 3 * columns], dtype, device)?;
                target.assign(s![.., 1.., ..2 * columns;-2], &chain(device)?)?;
                target.assign(s![.., ..rows, 2 * columns..], &chain(device)?).map(|()| target)
            });
        }
    }
}

#[test]
fn work_past_the_caches_is_streamed_to_the_right_elements() {
    const SHAPE: [usize; 2] = [4200, 1003];
    let values = Vec::from_iter((0..SHAPE[0] * SHAPE[1]).map(|at| (at % 4093) as f32));
    for isa in Isa::available() {
        let device = Device::with_backend(Box::new(Cpu::new(Threads::Current, Mode::Tuned).with_isa(isa)));
        let x = Tensor::from_slice(&values, SHAPE, &device).unwrap();
        let sums = x.add(x.narrow(0, 0, 1).unwrap()).unwrap().to_vec::<f32>().unwrap();
        let expected = values.iter().zip(values[..SHAPE[1]].iter().cycle()).map(|(x, y)| x + y);
        assert!(sums.into_iter().eq(expected), "{isa:?}");
    }
}

//! Tests the constructors, the random generators, `cast`, and the ways to move data into and out of a tensor.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::half::f16;
use wgtensor::ndarray::{self, Array3, ArrayViewD, ShapeBuilder, s};
use wgtensor::{DType, ErrorKind, Tensor};

use crate::kit::*;

pub fn register(suite: &mut Suite) {
    conform(suite, "from_vec", any_shapes(), |case, shape| {
        let x = case.input(shape, Values::Any)?;
        case.check(|| Ok(x.tensor.clone()), || x.array.clone())
    });
    conform(suite, "zeros", any_shapes(), |case, shape| {
        let (dtype, device) = (case.dtype, case.device.clone());
        // Leaves a dirty buffer of this size in the pool.
        drop(Tensor::ones(shape, dtype, &device)?.eval()?);
        case.check(|| Tensor::zeros(shape, dtype, &device), || Array::from_fn(dtype, shape, |_| Num::Int(0)))
    });
    conform(suite, "ones", any_shapes(), |case, shape| {
        let (dtype, device) = (case.dtype, case.device.clone());
        case.check(|| Tensor::ones(shape, dtype, &device), || Array::from_fn(dtype, shape, |_| Num::Int(1)))
    });
    conform(suite, "full", any_shapes(), |case, shape| {
        let (dtype, device) = (case.dtype, case.device.clone());
        let value = case.note(|rng| rng.pick(&edges(dtype)));
        case.check(|| Tensor::full(shape, value, dtype, &device), || Array::from_fn(dtype, shape, |_| value))
    });
    conform(suite, "arange", [&[7, 0, 1], &TILE_EDGES[..]].concat(), |case, &len| arange(case, len));
    conform(suite, "cast", any_shapes(), |case, shape| {
        let x = case.input(shape, Values::Any)?;
        let to = case.note(|rng| rng.pick(&DTYPES));
        case.check(|| x.tensor.cast(to), || x.map(to, Want::from))
    });
    conform_as(suite, "cast", "holds_between_all_dtypes", [2048], |case, &len| {
        let mut sweep = Values::Any.array(case.dtype, &[len], &mut case.rng);
        sweep.values.iter_mut().zip(edges(case.dtype)).for_each(|(slot, edge)| *slot = edge);
        let x = case.dense(sweep)?;
        DTYPES.into_iter().try_for_each(|to| {
            case.note(|_| to);
            case.check(|| x.tensor.cast(to), || x.map(to, Want::from))
        })
    });
    conform(suite, "to_device", any_shapes(), |case, shape| {
        let x = case.input(shape, Values::Any)?;
        let (home, away) = (case.device.clone(), Target::Cpu.open()?);
        let there = x.tensor.to_device(&away)?;
        assert_eq!(there.device(), &away);
        case.check(|| there.to_device(&home), || x.array.clone())
    });
    tests_on!(suite, Target::ALL;
        every_f16_survives_a_trip_through_f32,
        uploads_keep_subnormals_and_nan_payloads,
        arange_is_exact_for_large_integers_and_short_of_its_end,
        rand_is_uniform_and_the_same_on_every_device,
        randn_is_normal_and_the_same_on_every_device,
        from_ndarray_takes_any_layout_and_to_ndarray_gives_it_back,
        from_slice_and_every_way_of_reading_agree,
    );
    tests!(suite; impossible_tensors_and_reads_are_refused, a_move_to_a_full_device_is_refused_by_name);
}

fn arange(case: &mut Case, len: usize) -> Outcome {
    let (dtype, device) = (case.dtype, case.device.clone());
    let (start, step, len) = match dtype {
        DType::Bool => (0.0, 1.0, len.min(2)),
        DType::U8 => (3.0, 2.0, len.min(120)),
        DType::I8 => (120.0, -2.0, len.min(120)),
        DType::U32 => (4e9, 3.0, len),
        _ if dtype.holds_floats() => case.note(|rng| rng.pick(&[(-2.5, 0.25, len), (7.0, -3.0, len)])),
        _ => case.note(|rng| rng.pick(&[(-5.0, 1.0, len), (100.0, -7.0, len)])),
    };
    let at = |i: usize| start + step * i as f64;
    case.check(
        || Tensor::arange(start, at(len), step, dtype, &device),
        || Array::from_fn(dtype, &[len], |index| Num::Float(at(index[0]))),
    )
}

fn every_f16_survives_a_trip_through_f32(target: Target) -> Outcome {
    let all: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|x| !x.is_nan()).collect();
    let wide = vector(&all, &target.open()?)?.cast(DType::F32)?.eval()?;
    let back = wide.cast(DType::F16)?.to_vec::<f16>()?;
    for ((half, wide), back) in all.iter().zip(wide.to_vec::<f32>()?).zip(back) {
        assert_eq!((wide.to_bits(), back.to_bits()), (half.to_f32().to_bits(), half.to_bits()));
    }
    Ok(())
}

fn uploads_keep_subnormals_and_nan_payloads(target: Target) -> Outcome {
    let bits = [1, 0x8000_0001, 0x7fc1_2345, 0xffff_ffff];
    let x = vector(&bits.map(f32::from_bits), &target.open()?)?;
    assert_eq!(x.to_vec::<f32>()?.into_iter().map(f32::to_bits).collect::<Vec<_>>(), bits);
    Ok(())
}

fn arange_is_exact_for_large_integers_and_short_of_its_end(target: Target) -> Outcome {
    let device = target.open()?;
    let start = (1_i64 << 53) + 1;
    let large = Tensor::arange(start, start + 5, 2, DType::I64, &device)?;
    assert_eq!(large.to_vec::<i64>()?, [start, start + 2, start + 4]);
    assert_values(&Tensor::arange(0, 1, 0.3, DType::F32, &device)?, &[0.0, 0.3, 0.6, 0.9], 1e-7)?;
    assert_eq!(Tensor::arange(5, 0, 1, DType::I32, &device)?.shape(), [0]);
    assert_eq!(Tensor::arange(0, 256, 1, DType::U8, &device)?.to_vec::<u8>()?, Vec::from_iter(0..=255));
    Ok(())
}

/// The Kolmogorov-Smirnov statistic: the largest gap between the samples' distribution and `cdf`, times the square root
/// of their number.
fn kolmogorov_distance(samples: &[f32], cdf: fn(f64) -> f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f32::total_cmp);
    let count = sorted.len() as f64;
    let gaps = sorted.iter().zip(0..).map(|(&x, i)| (cdf(x.into()) - f64::from(i) / count).abs());
    gaps.fold(0.0, f64::max) * count.sqrt()
}

/// Checks that a generator follows `cdf`, has uncorrelated neighbours, depends on all of its seed and on nothing else,
/// and gives the same values as on the CPU. Returns the samples.
fn check_stream(
    target: Target,
    op: &str,
    draw: fn(&[usize], u64, &wgtensor::Device) -> wgtensor::Result<Tensor>,
    cdf: fn(f64) -> f64,
) -> Outcome<Vec<f32>> {
    let device = target.open()?;
    let tensor = draw(&[257, 255], 7, &device)?;
    let samples = tensor.to_vec::<f32>()?;
    // A correct generator exceeds 2.2 for about one seed in 8,000.
    assert!(kolmogorov_distance(&samples, cdf) < 2.2);
    // Mapped through `cdf`, the samples are uniform with variance 1/12. So the scaled lag-1 autocorrelation below is a
    // standard normal variable, and the bound is 4 standard deviations.
    let centred = |x: f32| cdf(x.into()) - 0.5;
    let neighbours = Sum::of(samples.windows(2).map(|pair| centred(pair[0]) * centred(pair[1])));
    assert!((12.0 * neighbours.total() / (samples.len() as f64).sqrt()).abs() < 4.0);

    assert_eq!(draw(&[257, 255], 7, &device)?.to_vec::<f32>()?, samples);
    for other_seed in [8, 7 + (1 << 32)] {
        assert_ne!(draw(&[257, 255], other_seed, &device)?.to_vec::<f32>()?[..4], samples[..4]);
    }
    assert!(draw(&[0, 3], 7, &device)?.to_vec::<f32>()?.is_empty());

    let on_cpu = Array::download(&draw(&[257, 255], 7, &Target::CpuUntuned.open()?)?)?;
    let expected = on_cpu.map(DType::F32, |x| Want::scaled(x.float(), 1.0));
    let mismatch = compare(&Array::download(&tensor)?, &expected, Contract::of(op).tolerance);
    assert_eq!(mismatch.map(|wrong| wrong.message), None);
    Ok(samples)
}

fn rand_is_uniform_and_the_same_on_every_device(target: Target) -> Outcome {
    let samples = check_stream(target, "rand", |shape, seed, on| Tensor::rand(shape, seed, on), |x| x)?;
    assert!(samples.iter().all(|x| (0.0..1.0).contains(x)));
    Ok(())
}

fn randn_is_normal_and_the_same_on_every_device(target: Target) -> Outcome {
    let cdf = |x: f64| 0.5 * libm::erfc(-x / std::f64::consts::SQRT_2);
    let samples = check_stream(target, "randn", |shape, seed, on| Tensor::randn(shape, seed, on), cdf)?;
    assert!(samples.iter().all(|x| x.is_finite()) && samples.iter().any(|x| x.abs() > 3.5));
    Ok(())
}

fn from_ndarray_takes_any_layout_and_to_ndarray_gives_it_back(target: Target) -> Outcome {
    let device = target.open()?;
    let number = |(i, j, k): (usize, usize, usize)| (i * 100 + j * 10 + k) as i32;
    let (c_order, fortran) = (Array3::from_shape_fn((3, 4, 5), number), Array3::from_shape_fn((3, 4, 5).f(), number));
    let (row, single) = (ndarray::arr1(&[1, 2, 3]), ndarray::arr0(9));
    let views: [ArrayViewD<'_, i32>; 8] = [
        c_order.view().into_dyn(),
        fortran.view().into_dyn(),
        c_order.view().permuted_axes([1, 2, 0]).into_dyn(),
        c_order.slice(s![..;-1, ..;-1, ..;-1]).into_dyn(),
        c_order.slice(s![1.., ..;-2, 1..;3]).into_dyn(),
        c_order.slice(s![.., 2..2, ..]).into_dyn(),
        row.broadcast((4, 3)).expect("a row broadcasts").into_dyn(),
        single.view().into_dyn(),
    ];
    for view in views {
        let tensor = Tensor::from_ndarray(&view, &device)?;
        assert_eq!(tensor.to_vec::<i32>()?, view.iter().copied().collect::<Vec<_>>());
        assert_eq!(tensor.to_ndarray::<i32>()?, view);
        assert_eq!(tensor.add(1)?.to_ndarray::<i32>()?, view.mapv(|x| x + 1));
    }
    let transposed = Tensor::from_ndarray(&c_order, &device)?.permute([2, 1, 0])?;
    assert_eq!(transposed.to_ndarray::<i32>()?, c_order.t().into_dyn());
    Ok(())
}

fn from_slice_and_every_way_of_reading_agree(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::from_slice(&[1_i8, 2, 3, 4, 5, 6], [2, 3], &device)?.transpose(0, 1)?.neg()?;
    assert_eq!((x.shape(), x.rank(), x.len(), x.is_empty()), (&[3, 2][..], 2, 6, false));
    assert_eq!((x.dtype(), x.device()), (DType::I8, &device));
    assert_eq!(pollster::block_on(x.to_vec_async::<i8>())?, [-1, -4, -2, -5, -3, -6]);
    assert_eq!(x.to_vec::<i8>()?, [-1, -4, -2, -5, -3, -6]);
    assert_eq!(x.slice(s![2, 0])?.to_scalar::<i8>()?, -3);
    Ok(())
}

fn impossible_tensors_and_reads_are_refused() -> Outcome {
    use ErrorKind::{InvalidArgument, Shape, Unsupported};
    let (device, f32) = (&Target::Cpu.open()?, DType::F32);
    refuses(Tensor::from_slice(&[1_u8; 5], [2, 3], device), Shape, "from_slice", &["5", "[2, 3]"]);
    refuses(Tensor::from_vec(vec![1_u8; 7], [2, 3], device), Shape, "from_vec", &["7", "[2, 3]"]);
    refuses(Tensor::zeros([1; 9], f32, device), Shape, "zeros", &["8"]);
    refuses(Tensor::zeros([1 << 16, 1 << 15], DType::U8, device), Unsupported, "zeros", &["[65536, 32768]"]);
    refuses(Tensor::ones([usize::MAX / 2 + 1, 2], f32, device), Unsupported, "ones", &[]);
    refuses(Tensor::rand([1 << 20; 4], 0, device), Unsupported, "rand", &["1048576"]);
    refuses(Tensor::full([1], 300, DType::U8, device), ErrorKind::DType, "full", &["300", "U8"]);
    refuses(Tensor::arange(0, 5, 0, f32, device), InvalidArgument, "arange", &["0"]);
    refuses(Tensor::arange(0, f64::NAN, 1, f32, device), InvalidArgument, "arange", &["NaN"]);
    refuses(Tensor::arange(0, 1e12, 1, f32, device), Unsupported, "arange", &[]);
    refuses(Tensor::arange(0, 300, 1, DType::U8, device), ErrorKind::DType, "arange", &["U8"]);
    let deep = ndarray::ArrayD::<f32>::zeros(vec![1; 9]);
    refuses(Tensor::from_ndarray(&deep, device), Shape, "from_ndarray", &["8"]);

    let x = ones(&[2, 3], device)?;
    refuses(x.to_vec::<i32>(), ErrorKind::DType, "to_vec", &["F32", "I32"]);
    refuses(x.to_ndarray::<f64>(), ErrorKind::DType, "to_ndarray", &["F32", "F64"]);
    refuses(x.to_scalar::<f32>(), Shape, "to_scalar", &["[2, 3]"]);
    Ok(())
}

fn a_move_to_a_full_device_is_refused_by_name() -> Outcome {
    let small = Target::Cpu.open_with(|builder| builder.memory_limit(1024))?;
    let moved = ones(&[1024], &Target::Cpu.open()?)?.to_device(&small);
    refuses(moved, ErrorKind::OutOfMemory, "to_device", &["4096", "1024"]);
    Ok(())
}

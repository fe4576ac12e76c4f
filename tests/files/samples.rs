//! The tensors that the fixtures hold, and helpers that compare tensors bit for bit and check errors.

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use test_support::Outcome;
use wgtensor::half::{bf16, f16};
use wgtensor::ndarray::s;
use wgtensor::{DType, Device, ErrorKind, Result, Tensor};

/// Every dtype, under its name in NumPy or PyTorch.
pub const DTYPES: [(&str, DType); 10] = [
    ("float32", DType::F32),
    ("float16", DType::F16),
    ("bfloat16", DType::BF16),
    ("float64", DType::F64),
    ("int32", DType::I32),
    ("uint32", DType::U32),
    ("int64", DType::I64),
    ("uint8", DType::U8),
    ("int8", DType::I8),
    ("bool", DType::Bool),
];

pub fn fixture(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files/fixtures");
    folder.join(name)
}

/// The `[2, 3]` tensor that make_fixtures.py has for `dtype`.
pub fn sample(dtype: DType, device: &Device) -> Result<Tensor> {
    let floats = [1.5, -2.25, 0.0, -0.0, f32::INFINITY, 1.0 / 16384.0];
    macro_rules! tensor {
        ($values:expr) => {
            Tensor::from_slice(&$values, [2, 3], device)
        };
    }
    match dtype {
        DType::F32 => tensor!(floats),
        DType::F16 => tensor!(floats.map(f16::from_f32)),
        DType::BF16 => tensor!(floats.map(bf16::from_f32)),
        DType::F64 => tensor!([0.1, -1e300, 0.0, -0.0, f64::INFINITY, 5e-324]),
        DType::I32 => tensor!([1, -2, 0, 0x0102_0304, i32::MIN, i32::MAX]),
        DType::U32 => tensor!([1, 2, 0, 0x0102_0304, 1 << 31, u32::MAX]),
        DType::I64 => tensor!([1, -2, 0, (1 << 53) + 1, i64::MIN, i64::MAX]),
        DType::U8 => tensor!([1, 2, 0, 100, 128, u8::MAX]),
        DType::I8 => tensor!([1, -2, 0, 100, i8::MIN, i8::MAX]),
        DType::Bool => tensor!([true, false, false, true, true, false]),
        other => panic!("no sample of {other:?}"),
    }
}

/// A view of a sample, with its expected shape and the row-major indices of the sample's elements that it holds.
pub struct View {
    pub tensor: Tensor,
    shape: &'static [usize],
    elements: &'static [usize],
}

/// The sample of `dtype` in each kind of layout.
pub fn views(dtype: DType, device: &Device) -> Result<Vec<View>> {
    let x = sample(dtype, device)?;
    let view = |tensor, shape, elements| View { tensor, shape, elements };
    let repeated = x.slice(s![.., 1..2])?.broadcast_to([2, 2])?;
    Ok(vec![
        view(x.clone(), &[2, 3], &[0, 1, 2, 3, 4, 5]),
        view(x.transpose(0, 1)?, &[3, 2], &[0, 3, 1, 4, 2, 5]),
        view(x.reshape([6])?.narrow(0, 1, 3)?, &[3], &[1, 2, 3]),
        view(x.slice(s![..;-1, ..;2])?, &[2, 2], &[3, 5, 0, 2]),
        view(repeated, &[2, 2], &[1, 1, 4, 4]),
        view(x.slice(s![1, 2])?, &[], &[5]),
        view(x.narrow(0, 1, 0)?, &[0, 3], &[]),
    ])
}

impl View {
    /// Asserts that `loaded` equals this view. The expected values come from indexing the sample, so a bug in reading
    /// views cannot hide itself.
    pub fn assert_is(&self, loaded: &Tensor) -> Outcome {
        let dtype = self.tensor.dtype();
        let whole = bits(&sample(dtype, &Device::cpu())?)?;
        let expected: Vec<u64> = self.elements.iter().map(|&index| whole[index]).collect();
        assert_eq!((loaded.dtype(), loaded.shape()), (dtype, self.shape));
        assert_eq!(bits(loaded)?, expected, "{dtype:?} {:?}", self.elements);
        Ok(())
    }
}

/// Asserts that `loaded` is, bit for bit, the sample of `dtype`.
pub fn assert_is_sample(loaded: &Tensor, dtype: DType) -> Outcome {
    views(dtype, &Device::cpu())?[0].assert_is(loaded)
}

fn bits(tensor: &Tensor) -> Result<Vec<u64>> {
    macro_rules! each {
        ($element:ty, $to_bits:expr) => {
            Ok((tensor.to_vec::<$element>()?.into_iter()).map(|value| u64::from($to_bits(value))).collect())
        };
    }
    match tensor.dtype() {
        DType::F32 => each!(f32, f32::to_bits),
        DType::F16 => each!(f16, f16::to_bits),
        DType::BF16 => each!(bf16, bf16::to_bits),
        DType::F64 => each!(f64, f64::to_bits),
        DType::I32 => each!(i32, i32::cast_unsigned),
        DType::U32 => each!(u32, u32::from),
        DType::I64 => each!(i64, i64::cast_unsigned),
        DType::U8 => each!(u8, u8::from),
        DType::I8 => each!(i8, i8::cast_unsigned),
        DType::Bool => each!(bool, u8::from),
        other => panic!("no bits of {other:?}"),
    }
}

/// Asserts that `result` is an error of `kind` that opens with `op`, and names `path` and each of `mentions`.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, (op, path): (&str, &Path), mentions: &[&str]) {
    let error = result.expect_err(&format!("{op} should fail, naming {mentions:?}"));
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    let opening = format!("{op}: {}: ", path.display());
    let Some(problem) = message.strip_prefix(&opening) else {
        panic!("`{message}` does not open with `{opening}`");
    };
    for mention in mentions {
        assert!(problem.contains(mention), "`{message}` lacks `{mention}`");
    }
}

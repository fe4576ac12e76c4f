//! The library's shader variants, for the compile checks.
//!
//! The variants are collected by lowering the ops for every dtype, and for each class of size and layout that picks a
//! variant. There is no limit to the number of fused chains, so a few long ones represent them, and together call every
//! scalar function.

use std::sync::{Arc, LazyLock};

use ndarray::s;

use super::DTYPES;
use super::candidates::forcing;
use super::test_device::TestDevice;
use super::tiles;
use crate::kernel::Shader;
use crate::op::tuning::{Class, Tuning};
use crate::op::{self, Epilogue, Function, UndefinedRows, WindowAxis};
use crate::{Attention, Conv, DType, Device, ErrorKind, Pool, Resize, Result, Tensor};

/// With axis 0 and with axis 1, these give each size and arrangement of team, in one pass and in several.
const LINES: [[usize; 2]; 5] = [[3, 5], [40, 40], [2, 100], [300, 40], [1, 9000]];

/// The plain variants, which every device can run.
pub(crate) fn plain_shaders() -> Vec<Arc<Shader>> {
    static SHADERS: LazyLock<Vec<Arc<Shader>>> = LazyLock::new(|| {
        compiled_by(Tuning::PLAIN, |device| {
            lower(Tensor::rand([1], 0, device));
            lower(Tensor::randn([1], 0, device));
            for dtype in DTYPES {
                let samples = Samples { dtype, device: device.clone() };
                samples.scalar_ops().unwrap();
                samples.layouts().unwrap();
                samples.lines().unwrap();
                samples.indexing().unwrap();
                samples.products().unwrap();
                samples.attention().unwrap();
                samples.images().unwrap();
            }
        })
    });
    SHADERS.clone()
}

/// The plain variants, and a few for each candidate of the tuning table. A few are enough, because layouts and dtypes
/// change a candidate in the same way as they change a plain variant.
pub(crate) fn library_shaders() -> Vec<Arc<Shader>> {
    static SHADERS: LazyLock<Vec<Arc<Shader>>> = LazyLock::new(|| {
        let mut shaders = plain_shaders();
        for (column, values) in
            Class::Discrete.columns().into_iter().filter(|column| ["large", "rows"].contains(&column.0))
        {
            for value in values {
                let changes = if column == "large" { forcing(&value) } else { format!("{column}={value},f16=on") };
                shaders.extend(compiled_by(Tuning::PLAIN.with(&changes).unwrap(), |device| {
                    for (dtype, size) in [(DType::F32, 41), (DType::F16, 40)] {
                        Samples { dtype, device: device.clone() }.candidate(size).unwrap();
                    }
                    if value.starts_with("wide") {
                        Samples { dtype: DType::F32, device: device.clone() }.large_products().unwrap();
                    }
                }));
            }
        }
        shaders.extend(super::attention::shaders());
        shaders.extend(vector_shaders());
        for gpu in [tiles::NVIDIA, tiles::APPLE] {
            let tuning = Tuning::PLAIN.with("f16=on,matrices=32,large=wide128").unwrap();
            shaders.extend(compiled_on(tiles::lowering(gpu, tuning), |device| {
                Samples { dtype: DType::F16, device: device.clone() }.large_products().unwrap();
            }));
        }
        shaders.sort_by_key(|shader| shader.id);
        shaders.dedup_by_key(|shader| shader.id);
        shaders
    });
    SHADERS.clone()
}

/// The variants of the memory-bound ops that access vectors, with F16 and BF16 converted in hardware and in software.
pub(crate) fn vector_shaders() -> Vec<Arc<Shader>> {
    let tuning = Tuning::PLAIN.with("rows=subgroups,f16=on").unwrap();
    let kinds =
        [(DType::F32, true), (DType::F16, true), (DType::F16, false), (DType::BF16, true), (DType::BF16, false)];
    let compiled = kinds.into_iter().flat_map(|(dtype, exact_halves)| {
        let device = TestDevice::idle().limits(|limits| (limits.tuning, limits.exact_halves) = (tuning, exact_halves));
        let (device, seen) = device.open_recording();
        Samples { dtype, device }.vectors().unwrap();
        std::mem::take(&mut *seen.lock().unwrap())
    });
    compiled.collect()
}

fn compiled_by(tuning: Tuning, work: impl FnOnce(&Device)) -> Vec<Arc<Shader>> {
    compiled_on(TestDevice::idle().ordering_as_wgpu().limits(|limits| limits.tuning = tuning), work)
}

fn compiled_on(device: TestDevice, work: impl FnOnce(&Device)) -> Vec<Arc<Shader>> {
    let (device, seen) = device.open_recording();
    work(&device);
    std::mem::take(&mut *seen.lock().unwrap())
}

/// Evaluates an op, unless the dtype does not have it.
fn lower(result: Result<Tensor>) {
    if let Err(error) = result.and_then(|tensor| tensor.eval()) {
        assert_eq!(error.kind(), ErrorKind::DType, "{error}");
    }
}

fn lower_all(results: impl IntoIterator<Item = Result<Tensor>>) {
    results.into_iter().for_each(lower);
}

struct Samples {
    dtype: DType,
    device: Device,
}

impl Samples {
    fn tensor(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        Tensor::zeros(shape, self.dtype, &self.device)
    }

    /// A row-major matrix, and a column-major one.
    fn matrices(&self, rows: usize, columns: usize) -> Result<[Tensor; 2]> {
        Ok([self.tensor([rows, columns])?, self.tensor([columns, rows])?.transpose(0, 1)?])
    }

    fn scalar_ops(&self) -> Result<()> {
        let x = self.tensor([8])?;
        let mut chain = x.clone();
        for (op, arity) in Function::ops() {
            if let Ok(next) = chain.apply(op, &vec![(&x).into(); arity - 1]) {
                chain = next.cast(self.dtype)?;
            }
        }
        lower(Ok(chain));
        lower(DTYPES.into_iter().try_fold(x, |x, other| x.cast(other)?.cast(self.dtype)));
        Ok(())
    }

    fn layouts(&self) -> Result<()> {
        let (wide, square) = (self.tensor([4, 600])?, self.tensor([40, 40])?);
        for view in [wide.clone(), wide.narrow(1, 0, 512)?, wide.narrow(1, 0, 3)?, square.transpose(0, 1)?] {
            let others = (0..6).map(|_| self.tensor(view.shape()));
            lower(view.contiguous());
            lower(view.lt(1)?.where_cond(&view, 0));
            lower({ others }.try_fold(view.clone(), |sum, other| sum.add(other?)));
            let mut target = self.tensor([view.shape()[0], view.shape()[1] + 1])?;
            target.assign(s![.., 1..], &view)?;
        }
        Ok(())
    }

    fn lines(&self) -> Result<()> {
        for shape in LINES {
            for (x, axis) in [(self.tensor(shape)?, 0), (self.tensor(shape)?, 1)] {
                lower_all([x.sum(axis), x.mean(axis), x.prod(axis), x.min(axis), x.max(axis)]);
                lower_all([x.any(axis), x.all(axis), x.argmin(axis), x.argmax(axis)]);
                lower_all([x.cumsum(axis), x.cumprod(axis), x.softmax(axis), x.log_softmax(axis)]);
                lower(x.sort(axis, false).map(|(values, _)| values));
                let (rows, weight) = (x.transpose(axis, 1)?, self.tensor([shape[axis as usize]])?);
                let channel = self.tensor([1])?;
                lower_all([Some(&weight), None].map(|bias| rows.layer_norm(&weight, bias, 0.1)));
                lower(rows.rms_norm(&weight, 0.1));
                lower(rows.unsqueeze(1)?.group_norm(1, &channel, &channel, 0.1));
            }
        }
        // The first length has every radix, and the second needs Bluestein's algorithm.
        for len in [840, 11] {
            let (complex, half) = (self.tensor([len, 2])?, self.tensor([len / 2 + 1, 2])?);
            lower_all([complex.fft(), complex.ifft(), self.tensor([len])?.rfft(), half.irfft(len)]);
        }
        Ok(())
    }

    fn indexing(&self) -> Result<()> {
        for (index_dtype, len) in [(DType::I32, 5), (DType::U32, 50), (DType::I64, 5000)] {
            let (x, indices) = (self.tensor([len])?, Tensor::arange(0, len, 1, index_dtype, &self.device)?);
            lower_all([x.gather(0, &indices), x.scatter(0, &indices, &x), x.scatter_add(0, &indices, &x)]);
            if index_dtype == DType::I64 {
                lower_all(["mul", "minimum", "maximum"].map(|fold| x.scatter_by(Some(fold), 0, &indices, &x)));
            }
        }
        Ok(())
    }

    fn products(&self) -> Result<()> {
        let tiled = [[8, 8, 8], [9, 9, 9], [8, 9, 8], [40, 8, 40], [41, 9, 41], [41, 8, 41], [8, 70_000, 8]];
        let thin = [[1, 8, 8], [1, 64, 8], [1, 65, 8], [1, 400, 8], [1, 4096, 8], [1, 300_000, 1]];
        for [m, k, n] in tiled.into_iter().chain(thin) {
            for a in self.matrices(m, k)? {
                self.matrices(k, n)?.iter().for_each(|b| lower(a.matmul(b)));
            }
            let (weight, bias) = (self.tensor([n, k])?, self.tensor([n])?);
            lower(self.tensor([m, k])?.linear(&weight, Some(&bias)));
            lower(Tensor::zeros([m, k], DType::F32, &self.device)?.linear(&weight, None));
        }
        Ok(())
    }

    fn attention(&self) -> Result<()> {
        for (keys, size) in [(5, 7), (5, 32), (5, 64), (5, 128), (20_000, 64)] {
            let (q, k) = (self.tensor([1, 1, 5, size])?, self.tensor([1, 1, keys, size])?);
            let masks = [self.tensor([keys])?, Tensor::zeros([keys], DType::Bool, &self.device)?];
            for causal in [false, true] {
                let plain = Attention::default().causal(causal);
                let masked = masks.iter().map(|mask| plain.clone().mask(mask));
                masked.chain([plain.clone()]).for_each(|options| lower(q.attention(&k, &k, options)));
            }
            // The forms that only ONNX's rewrite asks for.
            for undefined_rows in [UndefinedRows::Nan, UndefinedRows::ZeroWeights].into_iter().filter(|_| size == 64) {
                let family = op::Attention { query_scale: 0.5, undefined_rows, ..op::Attention::new(false, 1.0) };
                lower(q.attend(&k, &k, &[&masks[1], &masks[0]], family));
            }
        }
        Ok(())
    }

    /// Each op that the table picks a shader for.
    fn candidate(&self, size: usize) -> Result<()> {
        let [by_rows, by_columns] = self.matrices(size, size)?;
        lower(by_columns.matmul(&by_rows));
        lower(self.tensor([size])?.linear(&by_rows, None));
        let image = self.tensor([1, 4, 300, size])?;
        lower(image.conv2d(&self.tensor([8, 4, 3, 3])?, None, Conv::default()));
        lower(image.conv2d(&self.tensor([64, 4, 3, 3])?, None, Conv::default()));
        let (rows, weight) = (self.tensor([2, 400])?, self.tensor([400])?);
        lower_all([rows.softmax(1), rows.layer_norm(&weight, None, 0.1), rows.sum(1)]);
        let line = self.tensor([4096])?;
        lower((0..6).try_fold(line.flip(0)?, |sum, _| sum.add(self.tensor([4096])?)));
        Ok(())
    }

    fn vectors(&self) -> Result<()> {
        let (x, row, odd) = (self.tensor([64, 72])?, self.tensor([72])?, self.tensor([17, 19])?);
        lower(x.add(&row)?.mul(x.narrow(1, 0, 1)?)?.sub(x.flip(1)?));
        lower(x.cast(DType::F32)?.gt(0));
        lower_all([&x, &odd].map(|x| x.transpose(0, 1)?.contiguous()));
        lower_all([x.softmax(1), x.rms_norm(&row, 0.1), x.mean(0), x.max(1), x.any(0), odd.softmax(1)]);
        Ok(())
    }

    /// Products that take the largest tiles.
    fn large_products(&self) -> Result<()> {
        lower(self.tensor([2048, 64])?.matmul(&self.tensor([64, 2048])?));
        let image = self.tensor([2, 128, 128, 8])?.permute([0, 3, 1, 2])?;
        lower(image.conv2d(&self.tensor([128, 8, 3, 3])?, None, Conv::default()));
        Ok(())
    }

    fn images(&self) -> Result<()> {
        for image in [self.tensor([1, 8, 9, 9])?, self.tensor([1, 9, 9, 8])?.permute([0, 3, 1, 2])?] {
            lower(image.conv2d(&self.tensor([8, 1, 3, 3])?, Some(&self.tensor([8])?), Conv::default().groups(8)));
            lower_all([image.max_pool2d(Pool::new(2)), image.avg_pool2d(Pool::new(2))]);
        }
        for (channels, filters) in [(3, 1), (3, 8), (4, 8), (3, 40), (4, 40), (8000, 8)] {
            let (x, bias) = (self.tensor([1, channels, 9, 9])?, self.tensor([filters])?);
            let (weight, swapped) = (self.tensor([filters, channels, 3, 3])?, self.tensor([channels, filters, 3, 3])?);
            let line = |tensor: &Tensor| tensor.slice(s![.., .., 0, ..]);
            lower(x.conv2d(&weight, Some(&bias), Conv::default()));
            lower(x.conv2d(&weight, None, Conv::default()));
            lower(x.conv_transpose2d(&swapped, Some(&bias), Conv::default()));
            lower(line(&x)?.conv1d(&line(&weight)?, Some(&bias), Conv::default()));
            lower(line(&x)?.conv_transpose1d(&line(&swapped)?, None, Conv::default()));
        }
        // The epilogue at the end of a ResNet's block, which only models use: in the direct shader, in tiles, and with
        // split-K.
        for (channels, filters) in [(3, 1), (4, 8), (8000, 8)] {
            let (x, weight) = (self.tensor([1, channels, 9, 9])?, self.tensor([filters, channels, 3, 3])?);
            let (bias, residual) = (self.tensor([filters])?, self.tensor([1, filters, 7, 7])?);
            let activation = Some(Function::known("relu", self.dtype));
            let epilogue = Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last: true };
            let geometry = WindowAxis { kernel: 3, stride: 1, dilation: 1, padding: [0; 2] };
            lower(x.conv_general("conv2d", &weight, [geometry; 2], 1, None, epilogue));
        }
        let image = self.tensor([1, 1, 40, 2000])?;
        for window in [2, 10, 40] {
            lower(image.max_pool2d(Pool::new(window)));
            lower(image.avg_pool2d(Pool::new(window)));
        }
        for width in [1, 20, 1000] {
            lower(image.resize([20, width], Resize::bilinear().antialias(true)));
        }
        Ok(())
    }
}

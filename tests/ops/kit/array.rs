//! A plain row-major array on the host. The reference implementations work on it, so they share no code with the
//! library.

use wgtensor::half::{bf16, f16};
use wgtensor::{DType, Device, Element, Result, Tensor};

use super::Num;

/// The elements of a tensor of `dtype`. `T` is a [`Num`] for inputs, and something richer for expected results.
#[derive(Clone, Debug)]
pub struct Array<T = Num> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<T>,
}

/// Visits every index of `shape` in row-major order.
pub fn for_each_index(shape: &[usize], visit: &mut dyn FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&index);
        for (i, &size) in index.iter_mut().zip(shape).rev() {
            *i += 1;
            if *i < size {
                break;
            }
            *i = 0;
        }
    }
}

/// The shape that all of `shapes` broadcast to.
pub fn common_shape(shapes: &[&[usize]]) -> Vec<usize> {
    let mut common = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        let sizes = common.iter_mut().rev().zip(shape.iter().rev());
        sizes.filter(|(_, size)| **size != 1).for_each(|(common, &size)| *common = size);
    }
    common
}

impl<T: Copy> Array<T> {
    pub fn from_fn(dtype: DType, shape: &[usize], mut at: impl FnMut(&[usize]) -> T) -> Self {
        let mut values = Vec::with_capacity(shape.iter().product());
        for_each_index(shape, &mut |index| values.push(at(index)));
        Array { dtype, shape: shape.to_vec(), values }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The offset of `index` in `values`. `index` may belong to any shape that this array broadcasts to.
    pub fn position(&self, index: &[usize]) -> usize {
        let own = index[index.len() - self.rank()..].iter().zip(&self.shape);
        own.fold(0, |position, (&i, &size)| if size == 1 { position } else { position * size + i })
    }

    pub fn at(&self, index: &[usize]) -> T {
        self.values[self.position(index)]
    }

    pub fn map<U>(&self, dtype: DType, f: impl FnMut(T) -> U) -> Array<U> {
        let values = self.values.iter().copied().map(f).collect();
        Array { dtype, shape: self.shape.clone(), values }
    }

    pub fn reshaped(mut self, shape: &[usize]) -> Self {
        assert_eq!(self.values.len(), shape.iter().product::<usize>());
        self.shape = shape.to_vec();
        self
    }

    /// Gathers an array of `shape`. `redirect` turns each index of the result into the index of its source in `self`.
    pub fn rearranged(&self, shape: &[usize], redirect: impl Fn(&mut Vec<usize>)) -> Self {
        let mut source = Vec::new();
        Array::from_fn(self.dtype, shape, |index| {
            index.clone_into(&mut source);
            redirect(&mut source);
            self.at(&source)
        })
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        self.rearranged(shape, |_| ())
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        let shape: Vec<usize> = order.iter().map(|&axis| self.shape[axis]).collect();
        let mut source = vec![0; order.len()];
        Array::from_fn(self.dtype, &shape, |index| {
            order.iter().zip(index).for_each(|(&axis, &i)| source[axis] = i);
            self.at(&source)
        })
    }

    pub fn flipped(&self, axes: &[usize]) -> Self {
        self.rearranged(&self.shape, |index| {
            axes.iter().for_each(|&axis| index[axis] = self.shape[axis] - 1 - index[axis]);
        })
    }

    pub fn narrowed(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut shape = self.shape.clone();
        shape[axis] = len;
        self.rearranged(&shape, |index| index[axis] += start)
    }

    /// Replaces each lane by the first `len` values that `f` returns for it. As in ndarray, a lane is a 1-D slice along
    /// `axis`.
    pub fn map_lanes<U: Copy>(&self, axis: usize, dtype: DType, len: usize, f: impl Fn(&[T]) -> Vec<U>) -> Array<U> {
        let (old_len, inner) = (self.shape[axis], self.shape[axis + 1..].iter().product());
        let mut values = Vec::new();
        for outer in 0..self.shape[..axis].iter().product() {
            let lane = |i| (0..old_len).map(move |j| self.values[(outer * old_len + j) * inner + i]);
            let lanes: Vec<_> = (0..inner).map(|i| f(&lane(i).collect::<Vec<_>>())).collect();
            values.extend((0..len * inner).map(|n| lanes[n % inner][n / inner]));
        }
        let mut shape = self.shape.clone();
        shape[axis] = len;
        Array { dtype, shape, values }
    }
}

impl Array {
    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        match self.dtype {
            DType::F32 => self.upload_as(device, |n| n.float() as f32),
            DType::F16 => self.upload_as(device, |n| f16::from_f64(n.float())),
            DType::BF16 => self.upload_as(device, |n| bf16::from_f64(n.float())),
            DType::F64 => self.upload_as(device, Num::float),
            DType::I32 => self.upload_as(device, |n| n.int() as i32),
            DType::U32 => self.upload_as(device, |n| n.int() as u32),
            DType::I64 => self.upload_as(device, Num::int),
            DType::U8 => self.upload_as(device, |n| n.int() as u8),
            DType::I8 => self.upload_as(device, |n| n.int() as i8),
            DType::Bool => self.upload_as(device, Num::is_true),
            other => panic!("the suite does not know {other:?}"),
        }
    }

    fn upload_as<E: Element>(&self, device: &Device, convert: fn(Num) -> E) -> Result<Tensor> {
        let values: Vec<E> = self.values.iter().copied().map(convert).collect();
        Tensor::from_vec(values, &self.shape, device)
    }

    pub fn download(tensor: &Tensor) -> Result<Array> {
        fn floats<E: Element + Into<f64>>(tensor: &Tensor) -> Result<Vec<Num>> {
            Ok(tensor.to_vec::<E>()?.into_iter().map(|x| Num::Float(x.into())).collect())
        }
        fn ints<E: Element + Into<i64>>(tensor: &Tensor) -> Result<Vec<Num>> {
            Ok(tensor.to_vec::<E>()?.into_iter().map(|x| Num::Int(x.into())).collect())
        }
        let values = match tensor.dtype() {
            DType::F32 => floats::<f32>(tensor),
            DType::F16 => floats::<f16>(tensor),
            DType::BF16 => floats::<bf16>(tensor),
            DType::F64 => floats::<f64>(tensor),
            DType::I32 => ints::<i32>(tensor),
            DType::U32 => ints::<u32>(tensor),
            DType::I64 => ints::<i64>(tensor),
            DType::U8 => ints::<u8>(tensor),
            DType::I8 => ints::<i8>(tensor),
            DType::Bool => ints::<bool>(tensor),
            other => panic!("the suite does not know {other:?}"),
        }?;
        Ok(Array { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), values })
    }
}

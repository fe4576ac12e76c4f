//! The ops that create, view, rearrange and index tensors.

use super::contract::DTYPES;
use super::input::Layout::{Offset, Reversed, Strided, Transposed};
use super::input::random;
use super::{Case, scales};
use crate::DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32};
use crate::ndarray::{Array2, s};
use crate::{Device, INFER, PadMode, Tensor};

pub fn cases() -> Vec<Case> {
    [making(), views(), arranging(), indexing()].into_iter().flatten().collect()
}

fn making() -> Vec<Case> {
    let mut cases = vec![
        Case::new("from_vec", [], |x| Tensor::from_vec(vec![1_u8, 2, 255], [3], &x.device))
            .gives(U8, [1.0, 2.0, 255.0]),
        Case::new("from_slice", [], |x| Tensor::from_slice(&[i64::MIN, -1, i64::MAX], [3, 1], &x.device)),
        Case::new("from_ndarray", [], |x| {
            Tensor::from_ndarray(
                &Array2::from_shape_fn([5, 3], |(row, column)| (row * 3 + column) as f32).t(),
                &x.device,
            )
        }),
        Case::new("zeros", [], |x| Tensor::zeros([257], F32, &x.device)).gives(F32, [0.0; 257]),
        Case::new("ones", [], |x| Tensor::ones([257], F16, &x.device)).gives(F16, [1.0; 257]),
        Case::new("full", [], |x| Tensor::full([257], -7, I8, &x.device)).gives(I8, [-7.0; 257]),
        Case::new("arange", [], |x| Tensor::arange(5, -3, -2, I32, &x.device)).gives(I32, [5.0, 3.0, 1.0, -1.0]),
        Case::new("rand", [], |x| Tensor::rand([1025], 7, &x.device)),
        Case::new("randn", [], |x| Tensor::randn([1025], 7, &x.device)).scale(scales::one),
        Case::new("eval", [random([1025])], |x| x[0].neg()?.eval()),
        Case::new("ones", [], |x| Tensor::ones([65_536 * 256 + 1], F32, &x.device)?.slice(s![..;65_536 * 64]))
            .remark("past 65,535 workgroups")
            .gives(F32, [1.0; 5]),
    ];
    cases.extend(DTYPES.map(|dtype| {
        Case::new("to_device", [random([257]).of(dtype).edges()], |x| {
            x[0].to_device(&Device::cpu())?.to_device(&x.device)
        })
    }));
    cases
}

fn views() -> Vec<Case> {
    let cube = || [random([7, 5, 3])];
    let mut cases = vec![
        Case::new("reshape", [random([7, 5, 3]).laid(Transposed)], |x| x[0].reshape([INFER, 7])),
        Case::new("permute", cube(), |x| x[0].permute([2, 0, 1])),
        Case::new("transpose", cube(), |x| x[0].transpose(0, -1)),
        Case::new("squeeze", [random([7, 1, 3])], |x| x[0].squeeze(1)),
        Case::new("unsqueeze", cube(), |x| x[0].unsqueeze(1)),
        Case::new("broadcast_to", [random([5, 1])], |x| x[0].broadcast_to([2, 5, 3])),
        Case::new("narrow", [random([257]).of(U8)], |x| x[0].narrow(0, 1, 254)),
        Case::new("slice", cube(), |x| x[0].slice(s![1..;2, ..;-1, -1])),
        Case::new("flip", cube(), |x| x[0].flip([0, 2])),
        Case::new("split", cube(), |x| Ok(x[0].split(1, &[2, 3])?.swap_remove(1))),
    ];
    let scattered = [
        random([2, 33, 65]).laid(Transposed),
        random([2, 33, 65]).of(F64).laid(Transposed),
        random([33, 65]).of(BF16).laid(Transposed),
        random([3, 257]).laid(Offset),
        random([3, 257]).of(Bool).laid(Strided),
    ];
    cases.extend(scattered.map(|input| Case::new("contiguous", [input], |x| x[0].contiguous())));
    cases
}

fn arranging() -> Vec<Case> {
    let matrix = || [random([17, 33])];
    let mut cases = vec![
        Case::new("concat", [random([5, 33]), random([5, 2]).laid(Reversed)], |x| Tensor::concat(x, 1)),
        Case::new("concat", [random([5, 3]).of(U8), random([5, 2]).of(U8)], |x| Tensor::concat(x, 1)),
        Case::new("stack", [random([5, 33]), random([5, 33])], |x| Tensor::stack(x, 1)),
        Case::new("repeat", [random([5, 3])], |x| x[0].repeat([2, 7])),
        Case::new("tril", matrix(), |x| x[0].tril(1)),
        Case::new("triu", matrix(), |x| x[0].triu(-2)),
    ];
    let modes = [("constant", PadMode::constant(9)), ("reflect", PadMode::Reflect), ("edge", PadMode::Edge)];
    cases.extend(
        modes.map(|(name, mode)| Case::new("pad", matrix(), move |x| x[0].pad(&[(1, 2), (3, 0)], mode)).remark(name)),
    );
    cases.extend([F32, F16].map(|dtype| {
        Case::new("assign", [random([9, 33]).of(dtype), random([4, 31]).of(dtype)], |x| {
            let mut target = x[0].clone();
            target.assign(s![1..;2, 1..32], &x[1]).map(|()| target)
        })
    }));
    cases
}

fn indexing() -> Vec<Case> {
    let indices = |shape: &[usize], size: f64| random(shape).of(I32).within(-size, size);
    let rows = |dtype| [random([65, 33]).of(dtype), indices(&[2, 17], 65.0).of(I64)];
    let scattered = |len| [random([3, 65]), indices(&[3, len], 65.0), random([3, len])];
    vec![
        Case::new("index_select", rows(F32), |x| x[0].index_select(0, &x[1])),
        Case::new("index_select", rows(F16), |x| x[0].index_select(0, &x[1])),
        Case::new("gather", [random([5, 65]).laid(Transposed), random([5, 257]).of(U32).within(0.0, 65.0)], |x| {
            x[0].gather(1, &x[1])
        }),
        Case::new("scatter", scattered(257), |x| x[0].scatter(1, &x[1], &x[2])),
        Case::new("scatter_add", scattered(257), |x| x[0].scatter_add(1, &x[1], &x[2])).scale(scales::terms),
    ]
}

//! Matrix products, attention and the ops on images, at sizes just below and above the kernels' tile sizes.

use super::input::Layout::{ChannelsLast, Offset, Transposed};
use super::input::{Input, random};
use super::{Case, scales};
use crate::DType::{self, BF16, Bool, F16, F32, F64, I32, I64};
use crate::{Attention, Conv, Pool, Resize, Result, Tensor};

type Convolve = fn(&Tensor, &Tensor, Option<&Tensor>, Conv) -> Result<Tensor>;

pub fn cases() -> Vec<Case> {
    [matmul(), attention(), convolutions(), images()].into_iter().flatten().collect()
}

fn matmul() -> Vec<Case> {
    let pair = |[m, k, n]: [usize; 3], dtype| [random([m, k]).of(dtype), random([k, n]).of(dtype)];
    let operands = [
        pair([132, 260, 136], F32),
        pair([65, 33, 67], F32),
        pair([31, 17, 33], F32),
        pair([9, 4099, 9], F32),
        pair([1, 257, 65], F32),
        pair([65, 1028, 1], F32),
        pair([3, 33, 130], F32),
        pair([1, 300_001, 1], F32),
        pair([2, 0, 3], F32),
        [random([68, 36]).laid(Transposed), random([36, 72]).laid(Transposed)],
        [random([2, 1, 33, 17]).laid(Offset), random([3, 17, 35])],
        // More tiles than any card has multiprocessors, which makes CUDA choose its large tile.
        [random([200, 65, 8]), random([200, 8, 65])],
        pair([72, 264, 80], F16),
        pair([33, 65, 17], BF16),
        pair([33, 65, 17], F64),
        pair([33, 65, 17], I32),
        pair([9, 33, 5], I64),
    ];
    let linear = |[m, k, n]: [usize; 3], weights| {
        let inputs = [random([m, k]), random([n, k]).of(weights), random([n]).of(weights)];
        Case::new("linear", inputs, |x| x[0].linear(&x[1], Some(&x[2])))
    };
    let products = operands.map(|inputs| Case::new("matmul", inputs, |x| x[0].matmul(&x[1])));
    let others = [
        Case::new("matmul", pair([9, 4096, 9], F32).map(|x| x.within(0.0, 1.0)), |x| x[0].matmul(&x[1]))
            .of_one_sign(4096),
        linear([65, 128, 67], F32),
        linear([1, 576, 129], F32),
        linear([65, 128, 67], F16),
        linear([1, 576, 129], BF16),
        Case::new("einsum", [random([2, 17, 33]), random([2, 9, 33])], |x| {
            Tensor::einsum("bik,bjk->bji", &[&x[0], &x[1]])
        }),
    ];
    products.into_iter().chain(others).map(|case| case.scale(scales::terms)).collect()
}

fn attention() -> Vec<Case> {
    let case = |[queries, keys, size]: [usize; 3], dtype, causal: bool, mask: Option<DType>| {
        let shapes = [[1, 4, queries, size], [1, 2, keys, size], [1, 2, keys, size]];
        let mut inputs = Vec::from(shapes.map(|shape| random(shape).of(dtype).within(-1.0, 1.0)));
        inputs.extend(mask.map(|dtype| random([queries, keys]).of(dtype)));
        let remarks = [causal.then(|| "causal".to_owned()), mask.map(|dtype| format!("{dtype} mask"))];
        Case::new("attention", inputs, move |x| {
            let options = x[3..].iter().fold(Attention::default().causal(causal), Attention::mask);
            x[0].attention(&x[1], &x[2], options)
        })
        .remark(remarks.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .scale(scales::attention)
    };
    vec![
        case([65, 67, 64], F32, true, None),
        case([33, 31, 23], F32, false, Some(Bool)),
        case([1, 257, 128], F32, false, Some(F32)),
        case([1, 20_001, 8], F32, false, None),
        case([33, 65, 32], F16, true, None),
        case([130, 200, 128], F16, false, None),
        case([70, 131, 64], BF16, true, Some(F32)),
        // On CUDA the matrix units take these few queries, and the keys are split.
        case([1, 1100, 128], F16, false, Some(Bool)),
    ]
}

fn convolutions() -> Vec<Case> {
    let case = |op, convolve: Convolve, x: Input, weight: &[usize], filters: usize, options: Conv| {
        let dtype = x.dtype;
        let inputs = [x, random(weight).of(dtype), random([filters]).of(dtype)];
        Case::new(op, inputs, move |x| convolve(&x[0], &x[1], Some(&x[2]), options.clone())).scale(scales::terms)
    };
    let conv2d = |x, weight: [usize; 4], options| case("conv2d", Tensor::conv2d, x, &weight, weight[0], options);
    let plain = Conv::default;
    let upsampling = || plain().stride(2).padding(1).output_padding(1);
    vec![
        conv2d(random([2, 16, 15, 17]), [65, 16, 3, 3], plain().padding(1)),
        // On the CPU this case uses Winograd's method.
        conv2d(random([1, 64, 12, 12]), [32, 64, 3, 3], plain().padding(1)),
        conv2d(random([1, 3, 33, 31]), [17, 3, 7, 7], plain().stride(2).padding([3, 1])).remark("stride 2"),
        conv2d(random([1, 32, 9, 9]).laid(ChannelsLast), [40, 32, 1, 1], plain()),
        conv2d(random([1, 9, 17, 17]), [9, 1, 3, 3], plain().groups(9).padding(1)).remark("depthwise"),
        conv2d(random([1, 6, 11, 11]).of(F16), [10, 3, 3, 3], plain().groups(2).dilation(2)).remark("dilated groups"),
        case("conv1d", Tensor::conv1d, random([2, 5, 65]), &[9, 5, 3], 9, plain().stride(2)),
        case("conv_transpose1d", Tensor::conv_transpose1d, random([2, 5, 33]), &[5, 3, 3], 3, upsampling()),
        case("conv_transpose2d", Tensor::conv_transpose2d, random([1, 5, 9, 7]), &[5, 9, 3, 3], 9, upsampling()),
    ]
}

fn images() -> Vec<Case> {
    let image = || random([2, 3, 17, 33]);
    let overlapping = || Pool::new(3).stride(2).padding(1);
    let resize = |name, size, options: Resize| {
        Case::new("resize", [image()], move |x| x[0].resize(size, options)).remark(name).scale(scales::largest)
    };
    vec![
        Case::new("max_pool2d", [image().edges()], move |x| x[0].max_pool2d(overlapping())),
        Case::new("avg_pool2d", [image().laid(ChannelsLast)], |x| x[0].avg_pool2d(Pool::new(2).ceil_mode(true)))
            .scale(scales::terms),
        Case::new("avg_pool2d", [image()], |x| x[0].avg_pool2d(Pool::new([17, 33])))
            .remark("one window")
            .scale(scales::terms),
        resize("nearest", [9, 50], Resize::nearest()),
        resize("bilinear", [35, 65], Resize::bilinear()),
        resize("bicubic, antialiased", [5, 7], Resize::bicubic().antialias(true)),
    ]
}

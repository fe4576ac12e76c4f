//! The CPU's packed copies of weights, which may change nothing but the time that an op takes.

use test_support::{Outcome, Suite, Target, tests};
use wgtensor::ndarray::s;
use wgtensor::testing::check_close;
use wgtensor::{Conv, DType, Device, Result, Tensor};

type Use = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// Of an input and a weight that both hold `[96, 1152]`.
const USES: [Use; 7] = [
    |x, w| x.linear(w, None),
    |x, w| x.narrow(1, 0, 96)?.matmul(w),
    |x, w| x.reshape([2, 48, 1152])?.narrow(1, 0, 40)?.narrow(2, 0, 700)?.linear(&w.slice(s![3..90, 5..705])?, None),
    |x, w| x.linear(&w.flip(..)?, None),
    |x, w| x.reshape([2, 128, 18, 24])?.conv2d(&w.reshape([96, 128, 3, 3])?, None, Conv::default().padding(1)),
    |x, w| x.reshape([1, 256, 18, 24])?.conv2d(&w.reshape([96, 128, 3, 3])?, None, Conv::default().groups(2)),
    |x, w| {
        x.reshape([1, 96, 1152])?.narrow(2, 0, 9)?.conv_transpose1d(
            &w.reshape([96, 288, 4])?,
            None,
            Conv::default().stride(2),
        )
    },
];

pub fn register(suite: &mut Suite) {
    tests!(suite;
        a_weight_is_packed_on_its_second_use_and_gives_the_same_bits,
        a_write_to_a_weight_drops_its_packed_copy,
        a_packed_copy_takes_the_place_of_idle_memory,
        a_packed_copy_never_takes_the_room_that_a_tensor_needs,
    );
}

const BYTES: u64 = 96 * 1152 * 4;

fn operands(device: &Device) -> Result<[Tensor; 2]> {
    Ok([Tensor::randn([96, 1152], 1, device)?, Tensor::randn([96, 1152], 2, device)?])
}

fn a_weight_is_packed_on_its_second_use_and_gives_the_same_bits() -> Outcome {
    let device = Target::Cpu.open()?;
    for apply in USES {
        let [x, w] = operands(&device)?;
        let first = apply(&x, &w)?;
        let unpacked = device.stats().bytes_in_use;
        for _ in 0..2 {
            check_close(&apply(&x, &w)?, &first, 0.0, 0.0)?;
            assert!((BYTES / 2..2 * BYTES).contains(&(device.stats().bytes_in_use - unpacked)));
        }
        // Other views of the buffer must not take that copy for theirs.
        for other in USES {
            check_close(&other(&x, &w)?, &other(&x, &operands(&device)?[1])?, 0.0, 0.0)?;
        }
        device.trim_memory();
        assert_eq!(device.stats().bytes_reserved, unpacked);
        check_close(&apply(&x, &w)?, &first, 0.0, 0.0)?;
    }
    assert_eq!(device.stats().bytes_in_use, 0);
    Ok(())
}

fn a_write_to_a_weight_drops_its_packed_copy() -> Outcome {
    let device = Target::Cpu.open()?;
    for apply in USES {
        let [x, mut w] = operands(&device)?;
        check_close(&apply(&x, &w)?, &apply(&x, &w)?, 0.0, 0.0)?;
        w.assign(s![.., ..], &x)?;
        assert_eq!(device.stats().copies_on_write, 0);
        check_close(&apply(&x, &w)?, &apply(&x, &operands(&device)?[0])?, 0.0, 0.0)?;
    }
    Ok(())
}

fn a_packed_copy_takes_the_place_of_idle_memory() -> Outcome {
    let device = Target::Cpu.open()?;
    let [x, w] = operands(&device)?;
    drop(Tensor::randn([192, 1152], 3, &device)?);
    drop(x.linear(&w, None)?);
    let before = device.stats();
    drop(x.linear(&w, None)?);
    let after = device.stats();
    assert!(after.bytes_in_use >= before.bytes_in_use + BYTES && after.bytes_reserved <= before.bytes_reserved);
    Ok(())
}

fn a_packed_copy_never_takes_the_room_that_a_tensor_needs() -> Outcome {
    let device = Target::Cpu.open_with(|builder| builder.memory_limit(4 * BYTES))?;
    let [x, w] = operands(&device)?;
    let first = x.linear(&w, None)?;
    check_close(&x.linear(&w, None)?, &first, 0.0, 0.0)?;
    assert!(device.stats().bytes_in_use > 3 * BYTES);
    let filler = Tensor::from_vec(vec![0_u8; BYTES as usize * 5 / 4], [BYTES as usize * 5 / 4], &device)?;
    check_close(&x.linear(&w, None)?, &first, 0.0, 0.0)?;
    assert!(device.stats().peak_bytes <= 4 * BYTES && filler.dtype() == DType::U8);
    Ok(())
}

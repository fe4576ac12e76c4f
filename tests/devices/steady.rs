//! Tests that a warmed-up loop on the CPU makes no heap allocation and causes no page fault, in a process that does
//! nothing else.

use test_support::Outcome;
use test_support::fault_injection::heap;
use test_support::machine::Machine;
use wgtensor::{Attention, Conv, DType, Device, Pool, Result, Tensor};

/// This process's count of minor page faults, or `None` on a system without Linux's `/proc`.
fn page_faults() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    status.rsplit_once(") ")?.1.split(' ').nth(7)?.parse().ok()
}

/// A name, and ops on an F32 image of `[2, 16, 32, 32]` and a weight of `[32, 32]`.
type Work = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>);

#[rustfmt::skip]
const WORK: &[Work] = &[
    ("add", |x, _| x.add(x)),
    ("a chain", |x, w| x.add(w)?.gelu()?.mul(0.5)?.clamp(-1, x)),
    ("a chain that overwrites", |x, _| x.exp()?.eval().and_then(|y| y.relu())),
    ("a choice", |x, w| x.gt(w)?.where_cond(x, 0)),
    ("halves", |x, _| x.mul(2)?.cast(DType::F16)?.silu()),
    ("views", |x, _| x.permute([0, 2, 3, 1])?.unsqueeze(0)?.narrow(1, 1, 1)?.reshape([32, 32, 16])?.neg()),
    ("softmax", |x, _| x.softmax(-1)),
    ("a sum", |x, _| x.sum(-1)),
    ("a convolution", |x, w| x.conv2d(&w.reshape([16, 16, 2, 2])?, None, Conv::default().padding([1, 0]))),
    ("a pool", |x, _| x.max_pool2d(Pool::new([3, 2]))),
    ("a linear layer", |x, w| x.linear(w, Some(&w.narrow(0, 0, 1)?.squeeze(0)?))),
    ("a norm", |x, w| x.layer_norm(w, Some(w), 1e-5)),
    ("attention", |x, _| x.attention(x, x, Attention::default().causal(true))),
];

pub fn a_steady_loop_on_the_cpu_allocates_nothing_and_faults_no_page() -> Outcome {
    Machine::NO_DRIVER.run(|| {
        // The device has one thread, because waking a sleeping rayon thread allocates a job.
        let device = Device::builder().threads(1).open("cpu")?;
        let (x, weight) = (Tensor::randn([2, 16, 32, 32], 1, &device)?, Tensor::randn([32, 32], 2, &device)?);
        let mut counts = [0; WORK.len()];
        // There are four rounds. The first three warm up, and only the last one's counts are checked.
        let mut faults = [None; 4];
        for faults in &mut faults {
            counts.fill(0);
            for _ in 0..5 {
                for ((_, work), count) in WORK.iter().zip(&mut counts) {
                    let before = heap::allocations();
                    drop(work(&x, &weight)?.eval()?);
                    *count += heap::allocations() - before;
                }
            }
            *faults = page_faults();
        }
        let allocating = WORK.iter().zip(counts).filter(|&(_, count)| count > 0).map(|(work, count)| (work.0, count));
        assert_eq!(Vec::from_iter(allocating), []);
        assert_eq!(faults[3], faults[2]);
        Ok(())
    })
}

//! Programmatic dependent launch, by which a kernel starts before the previous one has completed, on sm_90 and later.
//!
//! Such a kernel must wait for its predecessor before it touches memory. The wait is added to every source here, so no
//! kernel can forget it. Only the cost of starting a kernel overlaps, which for a small one is much of its time.
//!
//! No kernel signals that its successor may start sooner than at its own end. On an H200 that saved 0.1 µs more on small
//! grids, and cost 1.9 µs on a grid of 4,096 blocks.

/// The first architecture that has `griddepcontrol`.
pub(super) const OLDEST_ARCHITECTURE: i32 = 90;

/// The compiler takes memory behind a `__restrict__` pointer to be constant, and might move its loads ahead of the wait.
/// It cannot move them ahead of a return, and cannot know that a GPU always has some multiprocessors.
const WAIT: &str = r#"
#ifdef __CUDACC_RTC__
    {
        unsigned multiprocessors;
        asm volatile("griddepcontrol.wait; mov.u32 %0, %%nsmid;" : "=r"(multiprocessors) :: "memory");
        if (multiprocessors == 0) return;
    }
#endif
"#;

/// `source` with the wait at the start of its one kernel, or `None` if that kernel is not found.
pub(super) fn with_wait(source: &str) -> Option<String> {
    let mut kernels = source.match_indices("\nextern \"C\" __global__");
    let (Some((kernel, _)), None) = (kernels.next(), kernels.next()) else { return None };
    let (signature, body) = source.split_at(kernel + source[kernel..].find('{')? + 1);
    Some([signature, WAIT, body].concat())
}

//! One GEMM as cuBLASLt describes it: `D = op(A) op(B) + C + bias`, over column-major matrices.
//!
//! cuBLASLt's descriptors cost only an allocation each, so they are made afresh for each call. The search for an
//! algorithm costs far more, so its answer is cached by the [`GemmShape`].

use std::ffi::{c_int, c_void};
use std::hash::Hash;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use super::MAX_SCRATCH_FLOATS;
use super::cublas_handle::{Cublas, Destroy, Opaque, SUCCESS, SetAttribute};
use crate::backend::cuda::code::Code;
use crate::{DType, Result};

// The values of cublasLt.h, cublas_api.h and library_types.h.
const ALLOC_FAILED: c_int = 3;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DESC_TRANSPOSES: [c_int; 2] = [3, 4];
const DESC_EPILOGUE: c_int = 7;
const DESC_BIAS_POINTER: c_int = 8;
const EPILOGUE_BIAS: u32 = 4;
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_BATCH_STRIDE: c_int = 6;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
/// Split-K may keep its partial sums only in the compute type. The other schemes round them to the result's dtype.
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

fn type_code(dtype: DType) -> c_int {
    match dtype {
        DType::F64 => 1,
        DType::F16 => 2,
        DType::BF16 => 14,
        _ => 0,
    }
}

/// A batch of column-major matrices, as they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct MatrixLayout {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// The stride from one column to the next.
    pub leading: usize,
    pub batch_stride: isize,
}

/// Everything about a GEMM that the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct GemmShape {
    /// A, B, C and D.
    pub matrices: [MatrixLayout; 4],
    /// The largest power of two, up to 256, that divides each matrix's address. D's divides the bias's address too.
    pub alignments: [u32; 4],
    /// Whether `op` transposes A, and whether it transposes B.
    pub transposes: [bool; 2],
    pub batches: usize,
    pub may_use_tf32: bool,
    pub has_bias: bool,
    /// Whether C is added. Otherwise it is not read.
    pub adds_c: bool,
}

/// The device addresses of one call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GemmAddresses {
    /// A, B, C and D.
    pub matrices: [u64; 4],
    /// One value of D's dtype for each of its rows, or null.
    pub bias: u64,
    /// Room for [`Algorithm::workspace_bytes`], or null if that is 0.
    pub workspace: u64,
}

/// cuBLASLt's `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Algorithm {
    choice: [u64; 8],
    pub workspace_bytes: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

/// The status of a cuBLASLt call that failed.
pub(super) type Status = c_int;

fn check(status: c_int) -> std::result::Result<(), Status> {
    if status == SUCCESS { Ok(()) } else { Err(status) }
}

/// An object that cuBLASLt allocated on the host, with the functions for its kind.
struct Descriptor {
    raw: Opaque,
    set: SetAttribute,
    destroy: Destroy,
}

impl Descriptor {
    fn new(
        (set, destroy): (SetAttribute, Destroy),
        create: impl FnOnce(*mut Opaque) -> c_int,
    ) -> std::result::Result<Self, Status> {
        let mut raw = null_mut();
        check(create(&mut raw)).map(|()| Self { raw, set, destroy })
    }

    fn set<T: Copy>(&self, attribute: c_int, value: T) -> std::result::Result<(), Status> {
        // SAFETY: the descriptor is live. cuBLASLt copies the bytes of `value`, and refuses a size that is wrong.
        check(unsafe { (self.set)(self.raw, attribute, from_ref(&value).cast(), size_of::<T>()) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `destroy` is the function for this kind of descriptor, and this is its last use.
        unsafe { (self.destroy)(self.raw) };
    }
}

impl GemmShape {
    /// The dtype of the sums, and so of the factors alpha and beta.
    fn sum_dtype(&self) -> DType {
        self.matrices[0].dtype.widened()
    }

    /// The descriptor of the operation, and those of A, B, C and D.
    fn describe(&self, cublas: &Cublas, bias: u64) -> std::result::Result<(Descriptor, [Descriptor; 4]), Status> {
        let (functions, sum_dtype) = (&cublas.functions, self.sum_dtype());
        let compute = match sum_dtype {
            DType::F64 => COMPUTE_64F,
            _ if self.may_use_tf32 => COMPUTE_32F_FAST_TF32,
            _ => COMPUTE_32F,
        };
        // SAFETY: `raw` is a valid place for the new descriptor.
        let create = |raw| unsafe { (functions.create_operation)(raw, compute, type_code(sum_dtype)) };
        let operation = Descriptor::new(functions.operation, create)?;
        for (attribute, is_transposed) in DESC_TRANSPOSES.into_iter().zip(self.transposes) {
            operation.set(attribute, c_int::from(is_transposed))?;
        }
        if self.has_bias {
            operation.set(DESC_EPILOGUE, EPILOGUE_BIAS)?;
            operation.set(DESC_BIAS_POINTER, bias)?;
        }
        let [a, b, c, d] = self.matrices.map(|MatrixLayout { dtype, rows, columns, leading, batch_stride }| {
            // SAFETY: `raw` is a valid place for the new descriptor.
            let layout = Descriptor::new(functions.layout, |raw| unsafe {
                (functions.create_layout)(raw, type_code(dtype), rows as u64, columns as u64, leading as i64)
            })?;
            if self.batches > 1 {
                layout.set(LAYOUT_BATCH_COUNT, self.batches as c_int)?;
                layout.set(LAYOUT_BATCH_STRIDE, batch_stride as i64)?;
            }
            Ok::<_, Status>(layout)
        });
        Ok((operation, [a?, b?, c?, d?]))
    }

    /// The algorithm that cuBLASLt's heuristic puts first, or `None` if it has none for this shape. The same shape
    /// always gets the same one, so results repeat.
    pub fn algorithm(&self, cublas: &Cublas, bias: u64) -> Result<Option<Algorithm>> {
        let search = || {
            let (functions, (operation, [a, b, c, d])) = (&cublas.functions, self.describe(cublas, bias)?);
            // SAFETY: `raw` is a valid place for the new descriptor.
            let wishes = Descriptor::new(functions.preference, |raw| unsafe { (functions.create_preference)(raw) })?;
            wishes.set(PREF_MAX_WORKSPACE_BYTES, 4 * MAX_SCRATCH_FLOATS as u64)?;
            wishes.set(PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_COMPUTE_TYPE)?;
            for (attribute, alignment) in PREF_MIN_ALIGNMENTS.into_iter().zip(self.alignments) {
                wishes.set(attribute, alignment)?;
            }
            let (mut found, mut count) = (Algorithm::default(), 0);
            let [operation, a, b, c, d, wishes] = [&operation, &a, &b, &c, &d, &wishes].map(|it| it.raw);
            // SAFETY: the handle and the descriptors are live, and `found` has room for the one result asked for.
            check(unsafe {
                (functions.heuristic)(cublas.handle.0, operation, a, b, c, d, wishes, 1, &mut found, &mut count)
            })?;
            Ok::<_, Status>((count > 0).then_some(found))
        };
        cublas.algorithms.get_or_make(self, || {
            let found = cublas.context.with_current(|_| search())?;
            Ok(found.inspect_err(|status| log::debug!("cuBLAS gave status {status} for {self:?}")).ok().flatten())
        })
    }
}

/// One call, with all that it needs to be made later. `algorithm` is the shape's.
pub(in crate::backend::cuda) struct GemmCall {
    pub(super) cublas: Arc<Cublas>,
    pub(super) shape: GemmShape,
    pub(super) algorithm: Algorithm,
    pub(super) addresses: GemmAddresses,
}

impl GemmCall {
    /// What decides which kernels cuBLASLt launches.
    pub fn shape(&self) -> &(impl Eq + Hash + use<>) {
        &self.shape
    }

    pub fn addresses(&self) -> &(impl Eq + Hash + use<>) {
        &self.addresses
    }

    /// Queues the GEMM on `stream`, and returns the driver's code that stands for cuBLASLt's status.
    ///
    /// # Safety
    /// The addresses must have the shape's alignments, and hold what it describes, in live allocations. The handle's
    /// context must be current, and `stream` must belong to it.
    pub unsafe fn issue(&self, stream: *mut c_void) -> Code {
        // SAFETY: the caller guarantees the addresses, the context and the stream.
        let Err(status) = (unsafe { self.multiply(stream) }) else { return Code::SUCCESS };
        log::debug!("cuBLAS gave status {status} for {:?}", self.shape);
        if status == ALLOC_FAILED { Code::OUT_OF_MEMORY } else { Code::INVALID_VALUE }
    }

    /// # Safety
    /// As for [`Self::issue`].
    unsafe fn multiply(&self, stream: *mut c_void) -> std::result::Result<(), Status> {
        let Self { cublas, shape, algorithm, addresses } = self;
        let (operation, layouts) = shape.describe(cublas, addresses.bias)?;
        let factor = |is_one: bool| -> *const c_void {
            match shape.sum_dtype() {
                DType::F64 => from_ref(if is_one { &1.0_f64 } else { &0.0 }).cast(),
                _ => from_ref(if is_one { &1.0_f32 } else { &0.0 }).cast(),
            }
        };
        let [a, b, c, d] = std::array::from_fn(|index| (addresses.matrices[index], layouts[index].raw));
        // SAFETY: the descriptors are live, and the factors are statics of the sums' dtype. The caller guarantees the
        // rest.
        #[rustfmt::skip]
        let status = unsafe {
            (cublas.functions.matmul)(
                cublas.handle.0, operation.raw,
                factor(true), a.0, a.1, b.0, b.1,
                factor(shape.adds_c), c.0, c.1, d.0, d.1,
                algorithm, addresses.workspace, algorithm.workspace_bytes, stream,
            )
        };
        check(status)
    }
}

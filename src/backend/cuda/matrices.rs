//! Decides whether a user's cooperative matrices are multiplied on the matrix units or in plain arithmetic.

use super::Cuda;
use super::emit::WITHOUT_MATRIX_UNITS;
use crate::Result;
use crate::backend::matrix_trial::MatrixSupport;
use crate::kernel::Shader;
use crate::op::CooperativeMatrices;

/// The first architecture whose matrix units multiply f16 in the layout that `mma.cuh` describes.
const LEAST_ARCHITECTURE: i32 = 75;

impl Cuda {
    /// The lines to put before the shader's translation. The first user's kernel that could use the matrix units runs
    /// their trial. That is the only shader of the library's own that brings cooperative matrices here.
    pub(super) fn matrix_prelude(&self, shader: &Shader) -> Result<&'static str> {
        if !shader.is_users || !shader.matrices.types.iter().any(|ty| ty.scalar == naga::Scalar::F16) {
            return Ok("");
        }
        let trial = || match self.context.architecture {
            LEAST_ARCHITECTURE.. => MatrixSupport::prove(self, CooperativeMatrices::of_halves(16)),
            _ => Ok(MatrixSupport::Absent),
        };
        let support = MatrixSupport::once(&self.matrices, &self.context.gpu.adapter.name, trial)?;
        Ok(if support.proven().is_some() { "" } else { WITHOUT_MATRIX_UNITS })
    }
}

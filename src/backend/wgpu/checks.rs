//! Chooses the runtime checks that wgpu compiles into a shader.
//!
//! A user's kernel gets all of them. The library's shaders go without those that the tests, in checked mode, show to be
//! unnecessary.

use wgpu::ShaderRuntimeChecks;

use crate::kernel::Shader;

pub(super) struct Checks {
    pub runtime: ShaderRuntimeChecks,
    pub zeroes_workgroup_memory: bool,
}

impl Checks {
    pub fn of(shader: &Shader) -> Self {
        let runtime = ShaderRuntimeChecks {
            // The tests cover the indices that follow from sizes and strides, but cannot cover all those read from a
            // tensor.
            bounds_checks: shader.is_users || shader.indexes_by_data(),
            // The counter that wgpu would add to each loop keeps drivers from unrolling it.
            force_loop_bounding: shader.is_users,
            // The division checks stay: they are what makes `x / 0` give `x`.
            ..ShaderRuntimeChecks::checked()
        };
        Self { runtime, zeroes_workgroup_memory: shader.is_users }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::kernel::Source;
    use crate::tests::variants::library_shaders;

    fn kept(shader: &Shader) -> [bool; 4] {
        let Checks { runtime, zeroes_workgroup_memory } = Checks::of(shader);
        [runtime.bounds_checks, runtime.force_loop_bounding, zeroes_workgroup_memory, runtime.int_div_checks]
    }

    #[test]
    fn a_users_kernel_keeps_every_check() {
        let mut shader = Shader::parse(Source::new("empty", "@compute @workgroup_size(1) fn main() {}")).unwrap();
        assert_eq!(kept(&shader), [false, false, false, true]);
        shader.is_users = true;
        assert_eq!(kept(&shader), [true; 4]);
    }

    #[test]
    fn library_shaders_keep_the_division_checks_and_bounds_checks_only_where_data_gives_an_index() {
        let shaders = library_shaders();
        let mut entries = [BTreeSet::new(), BTreeSet::new()];
        for shader in &shaders {
            let [bounds, others @ ..] = kept(shader);
            assert_eq!(others, [false, false, true], "{}", shader.source.name());
            entries[usize::from(bounds)].insert(shader.source.name());
        }
        let [unchecked, checked] = entries;
        let always = ["gather", "resample", "scatter_sum", "scatter_targets", "scatter_write", "sort_merge"];
        assert_eq!(Vec::from_iter(checked.difference(&unchecked).copied()), always);
        // Later passes look up earlier winners.
        let sometimes = ["reduce_pass", "sort_blocks"];
        assert_eq!(Vec::from_iter(checked.intersection(&unchecked).copied()), sometimes);
    }
}

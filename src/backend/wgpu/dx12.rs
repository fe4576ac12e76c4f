//! Tells which of DX12's two compilers wgpu took. It takes DXC if the app links it or the system's loader finds it, and
//! otherwise FXC, whose shader model has no subgroups and no f16.

use wgpu::{AdapterInfo, Features};

/// For the diagnosis: the compiler of a device with these features, or `None` on another API. wgpu does not say which it
/// took, but it gives a GPU's subgroup width with either, and the feature only with DXC.
pub(super) fn compiler(info: &AdapterInfo, features: Features) -> Option<&'static str> {
    let has_dxc = features.intersects(Features::SUBGROUP | Features::SHADER_F16);
    (info.backend == wgpu::Backend::Dx12).then_some(match (has_dxc, info.subgroup_min_size) {
        (true, _) => "DXC",
        (false, 0) => "FXC or DXC; this driver reports no subgroups, so neither can run the fastest shaders",
        (false, _) => {
            "FXC, which compiles slowly and leaves this GPU's subgroups and f16 unused; put `dxcompiler.dll`, from DXC \
             1.8.2502 or later, beside the program or on PATH, or open the GPU as `vulkan`"
        }
    })
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{Dx12, Vulkan};

    use super::*;

    #[test]
    fn fxc_is_blamed_only_where_the_gpu_has_subgroups_that_go_unused() {
        let described = |backend, subgroup_min_size, features| {
            compiler(
                &AdapterInfo { subgroup_min_size, ..AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, backend) },
                features,
            )
        };
        assert_eq!(described(Dx12, 32, Features::SUBGROUP), Some("DXC"));
        assert!(described(Dx12, 32, Features::empty()).is_some_and(|text| text.contains("`dxcompiler.dll`")));
        assert!(described(Dx12, 0, Features::empty()).is_some_and(|text| !text.contains("`dxcompiler.dll`")));
        assert_eq!(described(Vulkan, 32, Features::empty()), None);
    }
}

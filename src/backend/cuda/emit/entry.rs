//! Writes the `__global__` kernel, which sets up the module's variables and the built-in values, and calls the entry
//! point.

use naga::{AddressSpace, Binding, BuiltIn, GlobalVariable, Handle, Type, TypeInner};

use super::function::Callee;
use super::place::runtime_array;
use super::subgroup::{LANE, WARP, all_lanes};
use super::types::{Index, Shape};
use super::unit::Unit;
use super::{KERNEL_NAME, RESTRICT};
use crate::Result;
use crate::kernel::ScalarType;

/// The limits that hold on every CUDA device: for a kernel's parameters, static shared memory, and threads in a block.
const PARAMETER_BYTES: usize = 4096;
const SHARED_BYTES: u64 = 48 << 10;
const BLOCK_THREADS: u64 = 1024;

pub(super) fn write(unit: &mut Unit, main: &Callee, threads: u64) -> Result<String> {
    let shader = unit.shader;
    let mut body = Vec::new();
    // A uniform that is declared and never read still takes its room among the parameters.
    let mut uniform = format!("unsigned unused[{}];", shader.uniform_bytes.div_ceil(4).max(1));
    let mut has_shared = false;
    for (handle, global) in shader.module.global_variables.iter() {
        if shader.info.get_entry_point(0)[handle].is_empty() {
            continue;
        }
        let name = unit.globals[handle.index()].clone();
        match global.space {
            AddressSpace::Uniform => {
                let ty = unit.type_name(global.ty)?;
                uniform = format!("{ty} value;");
                body.push(format!("const {ty}& {name} = uniform.value;"));
            }
            AddressSpace::Storage { .. } => body.extend(bind(unit, handle)?),
            AddressSpace::WorkGroup if !shader.is_users => {}
            AddressSpace::WorkGroup => {
                has_shared = true;
                zero(unit, &name, global.ty, 1, &mut body)?;
            }
            _ => {
                let value = global.init.map_or(Ok("{}".into()), |init| unit.initializer(init))?;
                body.push(format!("{} {name} = {value};", unit.type_name(global.ty)?));
            }
        }
    }
    if has_shared {
        body.push("__syncthreads();".into());
    }
    let mut arguments = Vec::new();
    for argument in &shader.entry().function.arguments {
        arguments.push(input(unit, argument.ty, argument.binding.as_ref())?);
    }
    arguments.extend_from_slice(&main.globals);
    arguments.extend(main.takes_lanes.then(|| all_lanes(threads)));
    body.push(format!("{}({});", main.name, arguments.join(", ")));

    let mut parameters = String::from("const Uniform uniform");
    for (binding, &writable) in (1..).zip(&shader.writable) {
        // On a buffer that is written, `__restrict__` would let loads move across barriers.
        let restrict = if writable { "" } else { RESTRICT };
        parameters += &format!(", unsigned*{restrict} buffer{binding}, unsigned long long words{binding}");
    }
    Ok(format!(
        "struct __align__(16) Uniform {{ {uniform} }};\n\n\
         extern \"C\" __global__ void __launch_bounds__({threads}) {KERNEL_NAME}({parameters}) {{\n    {}\n}}\n",
        body.join("\n    ")
    ))
}

/// Checks that CUDA can launch the shader, and returns the number of threads in its block.
pub(super) fn check_limits(unit: &Unit) -> Result<u64> {
    let (shader, module) = (unit.shader, unit.module);
    let entry = shader.entry();
    if entry.stage != naga::ShaderStage::Compute {
        return Err(unit.refuse_variant("shader stage", &entry.stage));
    }
    if entry.workgroup_size_overrides.is_some() {
        return Err(unit.refuse("a workgroup size from an `override` that has no value"));
    }
    let threads = shader.invocations();
    if threads > BLOCK_THREADS {
        return Err(unit.exceed(format_args!("{threads} invocations a workgroup"), BLOCK_THREADS));
    }
    let parameters = (shader.uniform_bytes as usize).max(1).next_multiple_of(16) + 16 * shader.writable.len();
    if parameters > PARAMETER_BYTES {
        let what = format_args!("{parameters} bytes of parameters, counting its uniform and 16 a buffer");
        return Err(unit.exceed(what, PARAMETER_BYTES));
    }
    let shared = shader.workgroup_bytes();
    if shared > SHARED_BYTES {
        return Err(unit.exceed(format_args!("{shared} bytes of workgroup memory"), SHARED_BYTES));
    }
    for (_, global) in module.global_variables.iter() {
        let slots = match global.space {
            AddressSpace::Uniform => 0..1,
            AddressSpace::Storage { .. } => 1..shader.writable.len() as u32 + 1,
            _ => continue,
        };
        if let Some(at) = global.binding.filter(|at| at.group != 0 || !slots.contains(&at.binding)) {
            return Err(unit.refuse(format_args!(
                "a buffer at @group({}) @binding({}), since group 0 holds the uniform at 0 and storage from 1 with no gap",
                at.group, at.binding
            )));
        }
    }
    Ok(threads)
}

/// The lines that declare a storage variable's `Buffer`. A struct that ends in a runtime-sized array gets a second
/// `Buffer` for that array.
fn bind(unit: &mut Unit, handle: Handle<GlobalVariable>) -> Result<Vec<String>> {
    let module = unit.module;
    let global = &module.global_variables[handle];
    let stride = |ty: Handle<Type>| {
        let inner = &module.types[ty].inner;
        runtime_array(inner).map_or(inner.size(module.to_ctx()), |(_, stride)| stride)
    };
    let (unit_type, bytes) = unit.layout_unit();
    let extents = match unit.tail(global.ty) {
        Some(tail) => vec![(0, tail.offset.max(bytes)), (tail.offset, stride(tail.ty))],
        None => vec![(0, stride(global.ty))],
    };
    let binding = global.binding.map_or(0, |at| at.binding);
    let parameters = unit.global_parameters(handle)?;
    unit.define(&format!(
        "// The elements of `stride` words that fit after the first `start` words.\n\
         template <class T> __device__ inline void attach(Buffer<T>& buffer, {unit_type}* data, unsigned long long words, unsigned start, unsigned stride) {{\n    \
         const unsigned long long count = words < start ? 0 : (words - start) / stride;\n    \
         buffer = {{(T*)(data + start), count > 0xffffffffu ? 0xffffffffu : unsigned(count)}};\n}}"
    ));
    let memory = match unit.stores_halves {
        true => format!("({unit_type}*)buffer{binding}, 2 * words{binding}"),
        false => format!("buffer{binding}, words{binding}"),
    };
    let lines = parameters.into_iter().zip(extents).map(|((ty, name), (start, stride))| {
        format!("{ty} {name}; attach({name}, {memory}, {}, {});", start / bytes, stride / bytes)
    });
    Ok(lines.collect())
}

/// Adds loops in which the block's threads zero the workgroup variable `code`. Inside arrays, `code` stands for
/// `copies` values, which the loop's index `k` selects among.
fn zero(unit: &mut Unit, code: &str, ty: Handle<Type>, copies: u32, lines: &mut Vec<String>) -> Result<()> {
    let inner = &unit.module.types[ty].inner;
    match *inner {
        TypeInner::Array { base, size, .. } => {
            let count = unit.length(size)?;
            let index = match copies {
                1 => format!("k % {count}u"),
                _ => format!("k / {copies}u % {count}u"),
            };
            let element = unit.element(code, inner, Index::Computed(index))?;
            zero(unit, &element, base, copies * count, lines)
        }
        TypeInner::Struct { ref members, .. } => (members.iter().enumerate())
            .try_for_each(|(index, member)| zero(unit, &unit.member(code, ty, index), member.ty, copies, lines)),
        _ => {
            let ty = unit.type_name(ty)?;
            lines.push(format!("for (unsigned k = threadIdx.x; k < {copies}u; k += blockDim.x) {code} = {ty}{{}};"));
            Ok(())
        }
    }
}

/// The code for an argument of the entry point, which is a built-in value or a struct of them.
fn input(unit: &mut Unit, ty: Handle<Type>, binding: Option<&Binding>) -> Result<String> {
    let types = &unit.module.types;
    if let TypeInner::Struct { members, .. } = &types[ty].inner {
        let mut parts = Vec::new();
        for member in members {
            parts.push((input(unit, member.ty, member.binding.as_ref())?, &types[member.ty].inner));
        }
        return unit.compose(ty, &parts);
    }
    let [x, y, z] = unit.shader.entry().workgroup_size;
    let local = match (y, z) {
        (1, 1) => ["threadIdx.x".into(), "0u".into(), "0u".into()],
        _ => [format!("threadIdx.x % {x}u"), format!("threadIdx.x / {x}u % {y}u"), format!("threadIdx.x / {}u", x * y)],
    };
    let components = match binding {
        Some(Binding::BuiltIn(BuiltIn::LocalInvocationIndex)) => return Ok("threadIdx.x".into()),
        Some(Binding::BuiltIn(BuiltIn::SubgroupSize)) => return Ok(format!("{WARP}u")),
        Some(Binding::BuiltIn(BuiltIn::SubgroupInvocationId)) => return Ok(LANE.into()),
        Some(Binding::BuiltIn(BuiltIn::SubgroupId)) => return Ok(format!("threadIdx.x / {WARP}u")),
        Some(Binding::BuiltIn(BuiltIn::NumSubgroups)) => {
            return Ok(format!("{}u", u64::from(x * y * z).div_ceil(WARP)));
        }
        Some(Binding::BuiltIn(BuiltIn::LocalInvocationId)) => local.join(", "),
        Some(Binding::BuiltIn(BuiltIn::WorkGroupId)) => "blockIdx.x, blockIdx.y, blockIdx.z".into(),
        Some(Binding::BuiltIn(BuiltIn::NumWorkGroups)) => "gridDim.x, gridDim.y, gridDim.z".into(),
        Some(Binding::BuiltIn(BuiltIn::GlobalInvocationId)) => {
            let [a, b, c] = local;
            format!("blockIdx.x * {x}u + {a}, blockIdx.y * {y}u + {b}, blockIdx.z * {z}u + {c}")
        }
        Some(Binding::BuiltIn(other)) => return Err(unit.refuse_variant("built-in value", other)),
        _ => return Err(unit.refuse("an entry point's argument that is not a built-in value")),
    };
    let vector = unit.shape_name(Shape { kind: ScalarType::U32, size: 3 });
    Ok(format!("{vector}{{{components}}}"))
}

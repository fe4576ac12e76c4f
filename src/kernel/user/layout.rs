//! Lays out nested structs as WGSL says, where naga does not.
//!
//! A struct is aligned as its most aligned member is. naga forgets a member's `@align` once it has placed that member,
//! so it puts the struct too early inside another one. This reads the attributes from the text, and lays out every type
//! again.

use naga::proc::Layouter;
use naga::valid::MAX_TYPE_SIZE;
use naga::{Expression, Handle, Literal, Module, Type, TypeInner};
use rustc_hash::FxHashMap;

use super::text::{end_of_call, without_comments};
use crate::Result;
use crate::error::{ensure, error};

/// The prefix of the constants that [`evaluate`] appends to the source.
const PROBE_PREFIX: &str = "wgtensor_attribute_";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Attribute {
    Align,
    Size,
}

/// An attribute, with its struct and its member's position.
type Site = (Handle<Type>, usize, Attribute);

/// Corrects the offsets, sizes and strides in `module`, which was parsed from `text`.
pub(super) fn with_wgsl_layouts(name: &str, text: &str, mut module: Module) -> Result<Module> {
    let code = without_comments(text);
    let written = attributes(&code, &module);
    if written.iter().all(|((.., attribute), _)| *attribute == Attribute::Size) {
        return Ok(module);
    }
    let values = evaluate(&code, &written).ok_or_else(|| {
        error!(Kernel, "{name}: cannot evaluate the `@align` and `@size` attributes; write them as plain numbers")
    })?;
    let too_large = || error!(Kernel, "{name}: with its `@align`s, a type has more than {MAX_TYPE_SIZE} bytes");
    let mut natural = Layouter::default();
    natural.update(module.to_ctx()).map_err(|_| too_large())?;

    // The alignment of each type so far, by handle. naga orders a type after the types that it holds.
    let mut alignments: Vec<u32> = Vec::new();
    for handle in Vec::from_iter(module.types.iter().map(|(handle, _)| handle)) {
        let mut ty = module.types[handle].clone();
        let size_of = |ty: Handle<Type>| module.types[ty].inner.try_size(module.to_ctx()).ok_or_else(too_large);
        let round_up = |bytes: u32, alignment: u32| {
            bytes.checked_next_multiple_of(alignment).filter(|&bytes| bytes <= MAX_TYPE_SIZE).ok_or_else(too_large)
        };
        let mut alignment = 1;
        match &mut ty.inner {
            TypeInner::Struct { members, span } => {
                let mut end = 0_u32;
                for (position, member) in members.iter_mut().enumerate() {
                    let given = |attribute| values.get(&(handle, position, attribute)).copied();
                    let (least, size) = (size_of(member.ty)?, given(Attribute::Size));
                    ensure!(
                        size.is_none_or(|size| size >= least),
                        Kernel,
                        "{name}: the `@size` of `{}` in `{}` is below the {least} bytes of its type; raise it",
                        member.name.as_deref().unwrap_or_default(),
                        ty.name.as_deref().unwrap_or_default()
                    );
                    let own = given(Attribute::Align).unwrap_or(alignments[member.ty.index()]);
                    member.offset = round_up(end, own)?;
                    (end, alignment) = (member.offset.saturating_add(size.unwrap_or(least)), alignment.max(own));
                }
                // The structs that built-in functions return are not in the text, and keep naga's layout.
                if module.types.get_span(handle).is_defined() {
                    *span = round_up(end, alignment)?;
                } else {
                    ty = module.types[handle].clone();
                }
            }
            TypeInner::Array { base, stride, .. } => {
                alignment = alignments[base.index()];
                *stride = round_up(size_of(*base)?, alignment)?;
            }
            _ => alignment = natural[handle].alignment * 1,
        }
        alignments.push(alignment);
        if module.types.get(&ty).is_none() {
            module.types.replace(handle, ty);
        }
    }
    Ok(module)
}

/// Finds each `@align` and `@size` on a struct's member, with its argument in parentheses. `code` must have no
/// comments.
fn attributes<'a>(code: &'a str, module: &Module) -> Vec<(Site, &'a str)> {
    let mut found = Vec::new();
    for (handle, _) in module.types.iter().filter(|(_, ty)| matches!(ty.inner, TypeInner::Struct { .. })) {
        let declaration = module.types.get_span(handle).to_range().and_then(|range| code.get(range));
        // A member has one colon, and its attributes stand before that.
        for (position, member) in declaration.unwrap_or_default().split(':').enumerate() {
            for call in member.split('@').skip(1) {
                let Some(open) = call.find('(') else { continue };
                let attribute = match call[..open].trim() {
                    "align" => Attribute::Align,
                    "size" => Attribute::Size,
                    _ => continue,
                };
                found.push(((handle, position, attribute), &call[open..end_of_call(call, open)]));
            }
        }
    }
    found
}

/// Evaluates the attributes' arguments. Each may be any constant expression, so this appends it to the source as a
/// `const` and lets naga evaluate that.
fn evaluate(code: &str, written: &[(Site, &str)]) -> Option<FxHashMap<Site, u32>> {
    let probe =
        |(number, (_, argument)): (usize, &(Site, &str))| format!("\nconst {PROBE_PREFIX}{number} = u32{argument};");
    let probes: String = written.iter().enumerate().map(probe).collect();
    let module = naga::front::wgsl::parse_str(&format!("{code}{probes}")).ok()?;
    let values = module.constants.iter().filter_map(|(_, constant)| {
        let number: usize = constant.name.as_ref()?.strip_prefix(PROBE_PREFIX)?.parse().ok()?;
        let Expression::Literal(Literal::U32(value)) = module.global_expressions[constant.init] else { return None };
        Some((written.get(number)?.0, value))
    });
    Some(values.collect::<FxHashMap<_, _>>()).filter(|values| values.len() == written.len())
}

//! Finds cooperative matrices in a module, and repairs what naga's WGSL parser gets wrong about them.

use naga::{Block, Module, Statement};

use super::user::blocks_mut;

/// Moves each `coopStore` behind the evaluation of its arguments. naga's parser puts the statement before the `Emit` of
/// the last ones, so its validator or its writers would meet an expression that has no value yet.
pub(super) fn with_stores_after_their_arguments(mut module: Module) -> Module {
    let entries = module.entry_points.iter_mut().map(|entry| &mut entry.function);
    for function in module.functions.iter_mut().map(|(_, function)| function).chain(entries) {
        reorder(&mut function.body);
    }
    module
}

fn reorder(block: &mut Block) {
    block.iter_mut().flat_map(blocks_mut).for_each(reorder);
    let is_early = |pair: &[Statement]| match pair {
        [Statement::CooperativeStore { target, data }, Statement::Emit(range)] => {
            range.clone().any(|emitted| [*target, data.pointer, data.stride].contains(&emitted))
        }
        _ => false,
    };
    if !block.windows(2).any(is_early) {
        return;
    }
    let (mut statements, mut spans): (Vec<_>, Vec<_>) = std::mem::take(block).span_into_iter().unzip();
    for at in 1..statements.len() {
        if is_early(&statements[at - 1..=at]) {
            statements.swap(at - 1, at);
            spans.swap(at - 1, at);
        }
    }
    statements.into_iter().zip(spans).for_each(|(statement, span)| block.push(statement, span));
}

//! Allows a function that returns a value to end in a `loop` which only `return` leaves.
//!
//! WGSL allows that. naga's parser puts a `return` with no value after the loop, which its validator then refuses.

use naga::{Block, Module, Statement};

pub(super) fn without_unreachable_returns(mut module: Module) -> Module {
    for (_, function) in module.functions.iter_mut().filter(|(_, function)| function.result.is_some()) {
        trim(&mut function.body);
    }
    module
}

/// Removes the `return` that naga added at the end of `block`, or of the blocks that end it, after such a loop.
fn trim(block: &mut Block) {
    match &mut block[..] {
        [.., Statement::Loop { body, break_if: None, .. }, Statement::Return { value: None }] if !breaks(body) => {
            block.cull(block.len() - 1..);
        }
        [.., last] => super::blocks_mut(last).into_iter().for_each(trim),
        [] => {}
    }
}

/// Whether a loop's body has a `break` of its own.
fn breaks(block: &Block) -> bool {
    block.iter().any(|statement| match statement {
        Statement::Break => true,
        Statement::Loop { .. } | Statement::Switch { .. } => false,
        other => super::blocks(other).into_iter().any(breaks),
    })
}

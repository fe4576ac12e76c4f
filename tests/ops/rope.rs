//! Tests rotary position embeddings (`rope`), with the pairs interleaved and with them in the two halves of a head.

use test_support::{Outcome, Suite, Target, tests};
use wgtensor::{ErrorKind, Rope};

use crate::kit::*;

/// Batch, heads, positions and head size.
#[rustfmt::skip]
const SHAPES: [[usize; 4]; 12] = [
    [2, 3, 5, 6], [1, 1, 1, 2], [1, 2, 0, 4], [1, 9, 1, 64], [1, 2, 17, 8], [2, 1, 3, 30],
    [1, 2, 16, 32], [1, 1, 33, 34], [1, 3, 4, 128], [1, 1, 257, 2], [1, 1, 3, 514], [1, 2, 1025, 4],
];

pub fn register(suite: &mut Suite) {
    conform(suite, "rope", SHAPES, |case, shape| {
        let x = case.input(shape, Values::SPIKED)?;
        let (table, values) = ([shape[2], shape[3] / 2], Values::Between(-1.0, 1.0));
        let (cos, sin) = (case.input(&table, values)?, case.input(&table, values)?);
        let interleaved = case.note(|rng| rng.one_in(2));
        let style = || {
            if interleaved { Rope::Interleaved } else { Rope::Halves }
        };
        case.check(|| x.tensor.rope(&cos.tensor, &sin.tensor, style()), || reference(&x, &cos, &sin, interleaved))
    });
    tests!(suite; tables_that_do_not_fit_are_named);
}

fn reference(x: &Array, cos: &Array, sin: &Array, interleaved: bool) -> Expected {
    let half = x.shape[3] / 2;
    Array::from_fn(x.dtype, &x.shape, |index| {
        let i = index[3];
        let (pair, partner) = if interleaved { (i / 2, i ^ 1) } else { (i % half, (i + half) % (2 * half)) };
        let [cos, sin] = [cos, sin].map(|table| table.at(&[index[2], pair]).float());
        let other = x.at(&[index[0], index[1], index[2], partner]).float();
        Sum::of([x.at(index).float() * cos, if i < partner { -other } else { other } * sin]).want(x.dtype)
    })
}

fn tables_that_do_not_fit_are_named() -> Outcome {
    let device = Target::Cpu.open()?;
    let of = |shape: &[usize]| ones(shape, &device);
    let (x, table) = (of(&[1, 2, 5, 8])?, of(&[5, 4])?);
    refuses(x.rope(&of(&[4, 4])?, &table, Rope::Halves), ErrorKind::Shape, "rope", &["[4, 4]"]);
    refuses(x.rope(&table, &of(&[5, 8])?, Rope::Halves), ErrorKind::Shape, "rope", &["[5, 8]"]);
    refuses(of(&[1, 2, 5, 9])?.rope(&table, &table, Rope::Interleaved), ErrorKind::Shape, "rope", &["9"]);
    Ok(())
}

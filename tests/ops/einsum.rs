//! Tests `einsum` against a naive reference that sums over every value of every label.

use std::collections::BTreeMap;

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{DType, ErrorKind, Tensor};

use crate::kit::*;

/// An equation, its explicit form for the reference (with an output and no ellipsis), and the operands' shapes.
type Equation = (&'static str, &'static str, &'static [&'static [usize]]);

#[rustfmt::skip]
const EQUATIONS: [Equation; 23] = [
    ("ij,jk->ik", "ij,jk->ik", &[&[5, 7], &[7, 3]]),
    ("ij,jk", "ij,jk->ik", &[&[17, 33], &[33, 16]]),
    ("kj,ji", "kj,ji->ik", &[&[2, 3], &[3, 4]]),
    ("ij,jk->ik", "ij,jk->ik", &[&[2, 0], &[0, 3]]),
    ("i,i", "i,i->", &[&[257], &[257]]),
    ("i,j->ij", "i,j->ij", &[&[5], &[3]]),
    ("ij,ij->ij", "ij,ij->ij", &[&[4, 5], &[4, 5]]),
    ("ij->ji", "ij->ji", &[&[3, 65]]),
    ("ij->", "ij->", &[&[6, 5]]),
    ("ii", "ii->", &[&[5, 5]]),
    ("ii->i", "ii->i", &[&[5, 5]]),
    ("iij,jk->ki", "iij,jk->ki", &[&[3, 3, 4], &[4, 2]]),
    (",i->i", ",i->i", &[&[], &[3]]),
    ("ij,kl->il", "ij,kl->il", &[&[2, 3], &[4, 5]]),
    ("bhqd, bhkd -> bhqk", "bhqd,bhkd->bhqk", &[&[2, 3, 5, 8], &[2, 3, 7, 8]]),
    ("abcd,dbe->eac", "abcd,dbe->eac", &[&[2, 3, 4, 5], &[5, 3, 2]]),
    ("...ij,...jk->...ik", "abij,bjk->abik", &[&[2, 3, 4, 5], &[3, 5, 2]]),
    ("...ij,...jk", "aij,ajk->aik", &[&[1, 4, 5], &[3, 5, 2]]),
    ("i...->...", "iab->ab", &[&[3, 4, 5]]),
    ("bi,oij,bj->bo", "bi,oij,bj->bo", &[&[3, 4], &[2, 4, 5], &[3, 5]]),
    ("ij,kl,jk->il", "ij,kl,jk->il", &[&[2, 3], &[4, 5], &[3, 4]]),
    ("ai,b,ci,,i->cab", "ai,b,ci,,i->cab", &[&[2, 3], &[2], &[4, 3], &[], &[3]]),
    ("ij,kk,jl,li", "ij,kk,jl,li->", &[&[2, 3], &[2, 2], &[3, 4], &[4, 2]]),
];

pub fn register(suite: &mut Suite) {
    conform(suite, "einsum", EQUATIONS, |case, &(equation, spelled_out, shapes)| {
        let inputs = shapes.iter().map(|shape| case.input(shape, Values::FINITE));
        let inputs = inputs.collect::<Outcome<Vec<Input>>>()?;
        let tensors: Vec<&Tensor> = inputs.iter().map(|input| &input.tensor).collect();
        case.check(|| Tensor::einsum(equation, &tensors), || reference(spelled_out, &inputs))
    });
    tests_on!(suite, Target::ALL; the_order_of_contraction_keeps_intermediates_small);
    tests!(suite; equations_that_do_not_fit_are_named);
}

fn reference(equation: &str, inputs: &[Input]) -> Expected {
    let (terms, result) = equation.split_once("->").expect("an explicit equation");
    let operands: Vec<(&str, &Input)> = terms.split(',').zip(inputs).collect();
    let mut sizes = BTreeMap::new();
    for (label, &size) in operands.iter().flat_map(|(term, x)| term.chars().zip(&x.shape)) {
        sizes.entry(label).and_modify(|known| *known = size.max(*known)).or_insert(size);
    }
    let dtype = inputs[0].dtype;
    let shape: Vec<usize> = result.chars().map(|label| sizes[&label]).collect();
    let mut sums = Array::from_fn(dtype, &shape, |_| Sum::default());
    for_each_index(&Vec::from_iter(sizes.values().copied()), &mut |index| {
        let value_of: BTreeMap<char, usize> = sizes.keys().copied().zip(index.iter().copied()).collect();
        let index_of = |term: &str| term.chars().map(|label| value_of[&label]).collect::<Vec<_>>();
        let factors = operands.iter().map(|(term, x)| x.at(&index_of(term)));
        let place = sums.position(&index_of(result));
        sums.values[place].add(factors.fold(Num::Int(1), Num::times));
    });
    sums.map(dtype, |sum| sum.want(dtype))
}

/// Contracted from left to right, these equations would need an intermediate with too many elements, too many axes, and
/// more bytes than the memory limit, respectively.
fn the_order_of_contraction_keeps_intermediates_small(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.memory_limit(8 << 20))?;
    // 300^4 is more elements than a tensor may have. The slower targets use a smaller size, where the memory limit
    // catches a bad order.
    let n = if target == Target::Cpu { 300 } else { 48 };
    let cases: [(_, [&[usize]; 3], &[usize], _); 3] = [
        ("ij,kl,jk->il", [&[n, n], &[n, n], &[n, n]], &[n, n], n * n),
        ("abcde,efghi,abcd->fghi", [&[2; 5], &[2; 5], &[2; 4]], &[2; 4], 32),
        ("ij,jk,k->i", [&[2000, 2], &[2, 2000], &[2000]], &[2000], 4000),
    ];
    for (equation, shapes, shape, terms) in cases {
        let operands = shapes.iter().map(|shape| ones(shape, &device)).collect::<Result<Vec<_>, _>>()?;
        let result = Tensor::einsum(equation, &Vec::from_iter(&operands))?;
        assert_eq!(result.shape(), shape);
        assert!(result.to_vec::<f32>()?.iter().all(|&sum| sum == terms as f32), "{equation}");
    }
    Ok(())
}

fn equations_that_do_not_fit_are_named() -> Outcome {
    use ErrorKind::{InvalidArgument, Shape};
    let x = ones(&[2, 3], &Target::Cpu.open()?)?;
    refuses(Tensor::einsum("ij,jk->ik", &[&x, &x]), Shape, "einsum", &["j", "2", "3"]);
    refuses(Tensor::einsum("ijk->i", &[&x]), Shape, "einsum", &["ijk", "[2, 3]"]);
    refuses(Tensor::einsum("ii", &[&x]), Shape, "einsum", &["2", "3"]);
    refuses(Tensor::einsum("ij,ij", &[&x, &x.cast(DType::I32)?]), ErrorKind::DType, "einsum", &["F32", "I32"]);
    for equation in ["ij,jk", "ij->z", "ij->ii", "i$", "ij->j->i", "..ij", "é"] {
        refuses(Tensor::einsum(equation, &[&x]), InvalidArgument, "einsum", &[equation]);
    }
    refuses(Tensor::einsum("", &[]), InvalidArgument, "einsum", &[]);
    Ok(())
}

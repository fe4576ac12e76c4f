//! Tests fusion on random chains of views and elementwise ops. A chain must give the same bits when it is fused into
//! one kernel as when each op is evaluated separately, and each separate op must match its reference.

use test_support::{Outcome, Suite, Target, fail, is_full_run, tests_on};
use wgtensor::{DType, Result, Tensor};

use crate::binary::BINARY;
use crate::kit::*;
use crate::unary::UNARY;
use crate::views::{random_slicing, sliced_positions};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; a_chain_gives_the_same_bits_fused_and_step_by_step);
}

fn a_chain_gives_the_same_bits_fused_and_step_by_step(target: Target) -> Outcome {
    let device = target.open()?;
    for seed in 0..if is_full_run() { 400 } else { 60 } {
        let mut rng = Rng::seeded(&format!("chain {seed}"));
        let shape: Vec<usize> = (0..rng.below(4) + 1).map(|_| rng.pick(&[1, 3, 4, 5, 8])).collect();
        // The modulus of 14 picks the first four dtypes, which are the floats, twice as often as the others.
        let array = Values::SPIKED.array(DTYPES[seed % 14 % 10], &shape, &mut rng);
        let start = rng.pick(&Layout::ALL).place(array, &device, &mut rng)?;
        let description = format!("seed {seed}: {:?} {shape:?}", start.dtype);
        let first = Link { fused: start.tensor.clone(), unfused: start };
        let mut chain = Chain { links: vec![first], rng, description };
        for _ in 0..2 + seed % 11 {
            chain.grow()?;
        }
        chain.check()?;
    }
    Ok(())
}

/// One value of the chain in two forms: left deferred so that it fuses, and evaluated after every op.
#[derive(Clone)]
struct Link {
    fused: Tensor,
    unfused: Input,
}

struct Chain {
    links: Vec<Link>,
    rng: Rng,
    /// The ops so far, for the message of a failure.
    description: String,
}

impl Chain {
    /// Appends a random op to the chain.
    fn grow(&mut self) -> Outcome {
        let x = self.links[self.links.len() - 1].unfused.array.clone();
        let axis = self.rng.below(x.rank().max(1));
        match self.rng.below(12) {
            0 if x.rank() > 0 => self.push("flip", None, &|x, _| x.flip(axis as isize), x.flipped(&[axis]).into()),
            1 => {
                let order = self.rng.permutation(x.rank());
                let asked: Vec<isize> = order.iter().map(|&axis| axis as isize).collect();
                self.push("permute", None, &|x, _| x.permute(&asked), x.permuted(&order).into())
            }
            2 => {
                let slicing = random_slicing(&x.shape, &mut self.rng);
                let expected = sliced_positions(&x.shape, &slicing).map(x.dtype, |i| x.values[i].into());
                self.push("slice", None, &|x, _| x.slice(slicing.clone()), expected)
            }
            3 if x.rank() < 4 => {
                let shape = [&[2], &x.shape[..]].concat();
                self.push("broadcast_to", None, &|x, _| x.broadcast_to(&shape), x.broadcast(&shape).into())
            }
            3 => {
                let shape: Vec<usize> = x.shape.iter().rev().copied().collect();
                self.push("reshape", None, &|x, _| x.reshape(&shape), x.reshaped(&shape).into())
            }
            4 => {
                let to = self.rng.pick(&DTYPES);
                self.push("cast", None, &|x, _| x.cast(to), x.map(to, Want::from))
            }
            5..8 => {
                let unary = self.pick(UNARY, |unary| unary.name, x.dtype);
                self.push(unary.name, None, &|x, _| (unary.op)(x), unary.reference(&x))
            }
            _ => {
                let (binary, other) = (self.pick(BINARY, |binary| binary.name, x.dtype), self.partner(&x)?);
                let expected = binary.reference(&x, &other.unfused);
                self.push(binary.name, Some(other), &|x, y| (binary.op)(x, y.into()), expected)
            }
        }
    }

    /// Picks one of `ops` that accepts `dtype`.
    fn pick<T>(&mut self, ops: &'static [T], name: fn(&T) -> &str, dtype: DType) -> &'static T {
        let suits = |op: &&T| Contract::of(name(op)).dtypes.contains(&dtype);
        self.rng.pick(&Vec::from_iter(ops.iter().filter(suits)))
    }

    /// A second operand: an earlier link, which makes the chain a graph, or a new tensor.
    fn partner(&mut self, x: &Array) -> Outcome<Link> {
        let earlier = &self.links[self.rng.below(self.links.len())];
        if (earlier.unfused.dtype, &earlier.unfused.shape) == (x.dtype, &x.shape) && self.rng.one_in(2) {
            return Ok(earlier.clone());
        }
        let shape = self.rng.broadcastable(&x.shape);
        let array = Values::SPIKED.array(x.dtype, &shape, &mut self.rng);
        let unfused = self.rng.pick(&Layout::ALL).place(array, earlier.fused.device(), &mut self.rng)?;
        Ok(Link { fused: unfused.tensor.clone(), unfused })
    }

    /// Applies `op` to both forms of the last link, and checks the unfused result against `expected`.
    fn push(
        &mut self,
        name: &str,
        other: Option<Link>,
        op: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>,
        expected: Expected,
    ) -> Outcome {
        self.description += &format!(" -> {name} {:?} {:?}", expected.dtype, expected.shape);
        let last = &self.links[self.links.len() - 1];
        let other = other.as_ref().unwrap_or(last);
        let tensor = op(&last.unfused.tensor, &other.unfused.tensor)?.eval()?;
        let array = Array::download(&tensor)?;
        if let Some(wrong) = compare(&array, &expected, Contract::of(name).tolerance) {
            return fail(format!("{}: {}", self.description, wrong.message));
        }
        let fused = op(&last.fused, &other.fused)?;
        self.links.push(Link { fused, unfused: Input { array, tensor } });
        Ok(())
    }

    /// Compares the two forms of each link. It starts at the last, because reading an earlier link first would evaluate
    /// it and so shorten the fused chain.
    fn check(&self) -> Outcome {
        for (step, link) in self.links.iter().enumerate().rev() {
            let unfused = Expected::from(link.unfused.array.clone());
            if let Some(wrong) = compare(&Array::download(&link.fused)?, &unfused, 0.0) {
                return fail(format!("{}: fused up to step {step}, {}", self.description, wrong.message));
            }
        }
        Ok(())
    }
}

//! The projections of one value into heads become one product.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::F16;

use super::Checker;
use super::Launches::{Count, Only};
use super::net::{Net, Value};
use crate::kit::TWO_DEVICES;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES; projections_of_one_value_are_one_product);
    tests!(suite; other_products_are_not_joined);
}

/// `x` of `[2, 3, 4]` times `weight`, plus `bias`, as heads of 2 elements.
fn heads<'a>(x: Value<'a>, weight: Value<'a>, bias: Option<Value<'a>>) -> Value<'a> {
    let product = x.matmul(weight);
    bias.map_or(product, |bias| bias + product).reshape(&[2, 3, -1, 2])
}

fn plain_heads<'a>(net: &'a Net, x: Value<'a>) -> Value<'a> {
    heads(x, net.weight(&[4, 6]), None)
}

fn projections_of_one_value_are_one_product(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    for dtype in [checker.dtype, F16] {
        checker.dtype = dtype;
        // The widths differ, as with grouped heads, and each subset of the three has biases.
        for biased in 0..8 {
            checker.check(Only(&["matmul"]), |net| {
                let x = net.input(&[2, 3, 4]);
                let projection = |(index, width)| {
                    heads(x, net.weight(&[4, width]), (biased >> index & 1 == 1).then(|| net.weight(&[width])))
                };
                let [q, k, v] = [(0, 20), (1, 2), (2, 6)].map(projection);
                q.output();
                k.output();
                v
            });
        }
    }
    checker.finish()
}

fn other_products_are_not_joined() -> Outcome {
    type Second = for<'a> fn(&'a Net, Value<'a>) -> Value<'a>;
    let mut checker = Checker::on(Target::Cpu)?;
    let cases: [(usize, Second); 5] = [
        (2, |net, _| plain_heads(net, net.input(&[2, 3, 4]))),
        (2, |net, x| heads(x, net.replaced_weight(net.noise(&[4, 6])), None)),
        (2, |net, x| heads(x, net.weight(&[2, 4, 6]), None)),
        (2, |net, x| x.matmul(net.weight(&[4, 6])).op("Relu")),
        // Another product comes between the two.
        (3, |net, x| {
            net.input(&[2, 4]).matmul(net.weight(&[4, 4])).output();
            plain_heads(net, x)
        }),
    ];
    for (launches, second) in cases {
        checker.check(Count(launches), |net| {
            let x = net.input(&[2, 3, 4]);
            plain_heads(net, x).output();
            second(net, x)
        });
    }
    checker.finish()
}

//! The random operators, whose results can be judged only by their distribution.

use test_support::graphs::{Graph, Node, code, node};
use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::DType::{F16, F32};
use wgtensor::Tensor;

use crate::kit::{Load, TWO_DEVICES};

/// Each bound below is at least six standard errors wide at this many samples.
const SAMPLES: usize = 40_000;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES; each_operator_has_its_distribution, only_a_seed_makes_two_runs_draw_the_same);
}

/// The results of two runs of a node that gives `y`, as F32. It may read the constant `x`.
fn two_runs(node: Node, x: (&[f32], &[usize]), target: Target) -> Outcome<[Vec<f32>; 2]> {
    let graph = Graph::default().constant("x", x.0, x.1).node(node).output("y", F32);
    let model = graph.load(22, &target.open()?)?;
    let run = || model.run(&[])?["y"].cast(F32).and_then(|y: Tensor| y.to_vec());
    Ok([run()?, run()?])
}

/// One node of each operator but `Multinomial`, with the mean and the standard deviation that it has if `x` is 0.25.
fn nodes() -> [(Node, f64, f64); 5] {
    let (of_shape, like) =
        (|name| node(name, &[], &["y"]).ints("shape", &[2, SAMPLES as i64 / 2]), |name| node(name, &["x"], &["y"]));
    [
        (of_shape("RandomNormal").float("mean", -3.0).float("scale", 0.5), -3.0, 0.5),
        (of_shape("RandomUniform").float("low", 2.0).float("high", 5.0), 3.5, 0.75_f64.sqrt()),
        (like("RandomNormalLike").int("dtype", code(F16)), 0.0, 1.0),
        (like("RandomUniformLike"), 0.5, (1.0_f64 / 12.0).sqrt()),
        (like("Bernoulli"), 0.25, 0.1875_f64.sqrt()),
    ]
}

fn each_operator_has_its_distribution(target: Target) -> Outcome {
    for (node, mean, deviation) in nodes() {
        let [values, _] = two_runs(node, (&[0.25; SAMPLES], &[SAMPLES]), target)?;
        assert_eq!(values.len(), SAMPLES);
        let moment = |power| {
            values.iter().map(|&x| ((f64::from(x) - mean) / deviation).powi(power)).sum::<f64>() / SAMPLES as f64
        };
        assert!(moment(1).abs() < 0.03 && (moment(2) - 1.0).abs() < 0.05, "{mean}: {} and {}", moment(1), moment(2));
    }
    let chances = [0.0, 0.2, 0.0, 0.8, 0.0, 0.5, 0.25, 0.25, 0.0, 0.0];
    let multinomial = node("Multinomial", &["x"], &["y"]).int("sample_size", SAMPLES as i64);
    let [classes, _] = two_runs(multinomial, (&chances.map(|chance: f32| chance.ln() + 100.0), &[2, 5]), target)?;
    for (at, chance) in chances.into_iter().enumerate() {
        let count = classes[at / 5 * SAMPLES..][..SAMPLES].iter().filter(|&&class| class == (at % 5) as f32).count();
        assert!((count as f32 / SAMPLES as f32 - chance).abs() <= 0.06 * chance, "{count} draws of chance {chance}");
    }
    Ok(())
}

/// Every input is a constant, so this also shows that no such node is folded, and that no result is remembered.
fn only_a_seed_makes_two_runs_draw_the_same(target: Target) -> Outcome {
    for is_seeded in [false, true] {
        let multinomial = node("Multinomial", &["x"], &["y"]).int("sample_size", 60);
        for node in nodes().map(|(node, ..)| node).into_iter().chain([multinomial]) {
            let node = if is_seeded { node.float("seed", 1.5) } else { node };
            let [first, second] = two_runs(node, (&[0.5; 64], &[1, 64]), target)?;
            assert_eq!(first == second, is_seeded);
        }
    }
    Ok(())
}

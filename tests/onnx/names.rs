//! Names that a file defines more than once, in one graph or in a graph and its subgraphs.

use test_support::graphs::{Graph, Message, node, tensor, tensor_header};
use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::{DType, ErrorKind};

use crate::kit::{Load, assert_refused, branching, x_to_y, y_of};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        an_initializer_may_be_stored_twice_with_equal_contents,
        a_subgraph_may_not_redefine_an_outer_name,
        a_subgraph_may_reuse_a_name_that_it_does_not_shadow,
        a_loops_inputs_may_have_outer_names,
    );
}

fn an_initializer_may_be_stored_twice_with_equal_contents(target: Target) -> Outcome {
    let device = target.open()?;
    let adding = |first, second| x_to_y().initializer(first).initializer(second).op("Add", &["x", "w"], "y");
    let w = || tensor("w", &[2.0_f32, 0.0], &[2]);
    let typed = tensor_header("w", DType::F32, &[2]).float(4, 2.0).float(4, 0.0);
    for graph in [adding(w(), w()), adding(w(), typed), adding(w(), w()).any_input("w", DType::F32)] {
        assert_eq!(y_of::<f32>(&graph.load(13, &device)?, &[1.])?, [3., 1.]);
    }
    let long = |last: f32| tensor("w", &[vec![f32::NAN; 70_000], vec![last]].concat(), &[70_001]);
    assert_eq!(y_of::<f32>(&adding(long(2.0), long(2.0)).load(13, &device)?, &[1.])?[70_000], 3.);

    let unequal: [(Message, Message); 5] = [
        (w(), tensor("w", &[2.0_f32, 1.0], &[2])),
        (w(), tensor("w", &[2.0_f32, -0.0], &[2])),
        (w(), tensor("w", &[2.0_f32, 0.0], &[1, 2])),
        (w(), tensor("w", &[2.0_f32.to_bits(), 0], &[2])),
        (long(2.0), long(3.0)),
    ];
    for (first, second) in unequal {
        assert_refused(adding(first, second).load(13, &device), ErrorKind::Format, &["`w`", "twice"]);
    }
    Ok(())
}

/// A branch that gives `x + w`, with `w` yet to be defined.
fn adding_w() -> Graph {
    Graph::default().op("Add", &["x", "w"], "sum").output("sum", DType::F32)
}

/// The fields of `first`, and then those of `second`.
fn joined(first: Graph, second: Graph) -> Graph {
    Graph(first.0.append(second.0))
}

fn a_subgraph_may_not_redefine_an_outer_name(target: Target) -> Outcome {
    let device = target.open()?;
    let definitions = |value: f32| {
        let constant = node("Constant", &[], &["w"]).tensor("value", &[value], &[1]);
        let graph = Graph::default;
        [graph().constant("w", &[value], &[1]), graph().node(constant), graph().op("Neg", &["x"], "w")]
    };
    let replaceable = Graph::default().constant("w", &[100.0_f32], &[1]).any_input("w", DType::F32);
    for outer in definitions(2.0).into_iter().chain([Graph::default().any_input("w", DType::F32), replaceable]) {
        for inner in definitions(100.0) {
            let branch = joined(inner, adding_w());
            for choice in [branching(branch.clone()), branching(branching(branch))] {
                let graph = joined(outer.clone(), choice).any_input("x", DType::F32);
                assert_refused(graph.load(13, &device), ErrorKind::Format, &["`w`", "rename"]);
            }
        }
    }
    Ok(())
}

fn a_subgraph_may_reuse_a_name_that_it_does_not_shadow(target: Target) -> Outcome {
    let device = target.open()?;
    let choice = || branching(adding_w().constant("w", &[100.0_f32], &[1])).any_input("x", DType::F32);
    let (with_a_copy, with_a_later_one) = (choice().constant("w", &[100.0_f32], &[1]), choice().op("Neg", &["y"], "w"));
    for graph in [with_a_copy, with_a_later_one] {
        assert_eq!(y_of::<f32>(&graph.load(13, &device)?, &[1.])?, [101.]);
    }
    Ok(())
}

fn a_loops_inputs_may_have_outer_names(target: Target) -> Outcome {
    let body =
        Graph::default().input("count", DType::I64, &[]).input("go", DType::Bool, &[]).any_input("w", DType::F32);
    let body = joined(body.output("go", DType::Bool), adding_w());
    let graph = x_to_y().constant("count", &[3_i64], &[]).constant("w", &[2.0_f32], &[1]);
    let model = graph.node(node("Loop", &["count", "", "w"], &["y"]).graph("body", body)).load(13, &target.open()?)?;
    assert_eq!(y_of::<f32>(&model, &[10.])?, [32.]);
    Ok(())
}

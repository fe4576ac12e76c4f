//! Models at the limits on size and depth, and past them.

use test_support::graphs::{Graph, Message, Node, node, tensor};
use test_support::{self, Outcome, Suite};
use wgtensor::onnx::{Model, Run};
use wgtensor::{DType, Device, ErrorKind, Result};

use crate::kit::{assert_refused, branching, x_to_y, y_of};

pub fn register(suite: &mut Suite) {
    test_support::tests!(suite;
        the_deepest_nesting_needs_no_deep_stack,
        a_rank_over_8_is_refused_at_load,
        functions_may_expand_in_proportion_to_the_file,
        a_sparse_tensor_may_be_far_larger_than_its_file,
        folding_stops_when_its_work_budget_is_spent,
        nodes_with_unbounded_work_are_not_folded,
    );
    #[cfg(target_os = "linux")]
    test_support::tests!(suite; a_model_past_a_limit_is_refused_in_little_memory);
}

fn from_bytes(model: Message) -> Result<Model> {
    Model::from_bytes(&model.0, &Device::cpu())
}

fn call(function: &str, from: &str, to: &str) -> Node {
    node(function, &[from], &[to]).domain("local")
}

fn with_function(model: Message, name: &str, nodes: impl IntoIterator<Item = Node>) -> Message {
    let function = Message::default().bytes(1, name).bytes(10, "local").bytes(4, "x").bytes(5, "y");
    model.bytes(25, nodes.into_iter().fold(function, |function, node| function.bytes(7, node.0)))
}

/// A model that runs the node `last` 2^`levels` times, because each of its functions calls the next twice. Each call
/// passes on the attribute `list`, which the node `first` may set.
fn doubling(levels: usize, first: Node, last: Vec<Node>) -> Message {
    let model = (0..levels).fold(x_to_y().node(first).model(13), |model, level| {
        let next = |from, to| with_list(call(&format!("f{}", level + 1), from, to), "list");
        with_function(model, &format!("f{level}"), [next("x", "t"), next("t", "y")])
    });
    with_function(model, &format!("f{levels}"), last)
}

fn with_list(node: Node, name: &str) -> Node {
    node.attribute(name, 7, Message::default().bytes(21, "list"))
}

fn negation() -> Node {
    node("Neg", &["x"], &["y"])
}

fn branches(depth: usize) -> Message {
    let innermost = Graph::default().node(negation()).shaped_output("y", DType::F32, &["n"]);
    (0..depth).fold(innermost, |graph, _| branching(graph)).any_input("x", DType::F32).model(13)
}

fn calls(depth: usize) -> Message {
    let link =
        |model, level: usize| with_function(model, &format!("f{level}"), [call(&format!("f{}", level + 1), "x", "y")]);
    with_function(
        (1..depth).fold(x_to_y().node(call("f1", "x", "y")).model(13), link),
        &format!("f{depth}"),
        [negation()],
    )
}

fn the_deepest_nesting_needs_no_deep_stack() -> Outcome {
    let work = || {
        for nested in [branches, calls] {
            assert_eq!(y_of::<f32>(&from_bytes(nested(30))?, &[2.])?, [-2.]);
            for depth in [31, 2000] {
                assert_refused(from_bytes(nested(depth)), ErrorKind::Unsupported, &["30 deep"]);
            }
        }
        let endless = doubling(2, call("f0", "x", "y"), vec![call("f0", "x", "y")]);
        assert_refused(from_bytes(endless), ErrorKind::Unsupported, &["calls itself"]);
        Ok(())
    };
    std::thread::Builder::new().stack_size(1 << 20).spawn(work)?.join().unwrap()
}

/// Pads the model with a description of this length, so that it gets the higher limits of a larger file.
fn padded(model: Message, bytes: usize) -> Message {
    model.bytes(6, vec![b' '; bytes])
}

fn functions_may_expand_in_proportion_to_the_file() -> Outcome {
    let negations = |levels| doubling(levels, call("f0", "x", "y"), vec![negation()]);
    assert_eq!(y_of::<f32>(&from_bytes(negations(11))?, &[2.])?, [2.]);
    assert_refused(from_bytes(negations(12)), ErrorKind::Unsupported, &["functions expand", "nodes", "onnx.inliner"]);
    assert_eq!(y_of::<f32>(&from_bytes(padded(negations(12), 4000))?, &[2.])?, [2.]);
    Ok(())
}

fn a_rank_over_8_is_refused_at_load() -> Outcome {
    let with_weight = |rank| Graph::default().constant("w", &[1_u8], &vec![1; rank]).output("w", DType::U8).model(13);
    let with_input = |rank| Graph::default().input("w", DType::U8, &vec!["1"; rank]).output("w", DType::U8).model(13);
    for model in [&with_weight as &dyn Fn(usize) -> Message, &with_input] {
        from_bytes(model(8))?;
        assert_refused(from_bytes(model(9)), ErrorKind::Shape, &["`w`", "rank 9", "the most is 8"]);
    }
    let pool = node("MaxPool", &["x"], &["y"]).ints("kernel_shape", &[1; 1000]);
    assert_refused(from_bytes(x_to_y().node(pool).model(13)), ErrorKind::Format, &["`kernel_shape` has 1000 numbers"]);
    Ok(())
}

/// A `SparseTensorProto` named `y` that has this many F32 elements, the last of which is 7.
fn sparse(len: i64) -> Message {
    Message::default().bytes(1, tensor("y", &[7.0_f32], &[1])).bytes(2, tensor("", &[len - 1], &[1])).int(3, len)
}

fn a_sparse_tensor_may_be_far_larger_than_its_file() -> Outcome {
    let holding = |len| Graph(Message::default().bytes(15, sparse(len))).output("y", DType::F32).model(13);
    assert_eq!(from_bytes(holding(16 << 20))?.run(&[])?["y"].sum(..)?.to_scalar::<f32>()?, 7.0);
    assert_refused(from_bytes(holding(17 << 20)), ErrorKind::Unsupported, &["weights would take", "dense"]);
    Ok(())
}

/// The number of nodes that folding left to run, and the sum of the output `y`.
fn nodes_and_sum(graph: Graph) -> Result<(usize, f32)> {
    let (model, mut nodes) = (from_bytes(graph.output("y", DType::F32).model(13))?, 0);
    let outputs = model.run_with(&[], Run::default().progress(|_, total| nodes = total))?;
    Ok((nodes, outputs["y"].sum(..)?.to_scalar()?))
}

fn folding_stops_when_its_work_budget_is_spent() -> Outcome {
    let negations = |count: usize| {
        let first = Graph::default().constant("v0", &vec![1.0_f32; 16 << 10], &[16 << 10]);
        let graph = (0..count).fold(first, |graph, at| graph.op("Neg", &[&format!("v{at}")], &format!("v{}", at + 1)));
        nodes_and_sum(graph.op("Identity", &[&format!("v{count}")], "y"))
    };
    assert_eq!(negations(100)?, (0, 16384.0));
    let (left, sum) = negations(3001)?;
    assert!((1900..3000).contains(&left) && sum == -16384.0, "{left} nodes are left, and give {sum}");
    Ok(())
}

fn nodes_with_unbounded_work_are_not_folded() -> Outcome {
    let one = Graph::default().constant("one", &[1.0_f32], &[1, 1, 1]);
    let window = |op| node(op, &["one"], &["y"]).ints("kernel_shape", &[3]).ints("pads", &[2, 2]);
    let product = node("Einsum", &["one"; 5], &["y"]).string("equation", "ijk,ijk,ijk,ijk,ijk->i");
    for (node, sum) in [(window("MaxPool"), 3.0), (window("AveragePool"), 3.0), (product, 1.0)] {
        assert_eq!(nodes_and_sum(one.clone().node(node))?, (1, sum));
    }
    // An empty constant counts as large if its other axes are.
    let empty = Graph::default().constant::<f32>("empty", &[], &[1 << 16, 0]).constant("at", &[0_i64], &[1, 1]);
    assert_eq!(nodes_and_sum(empty.op("GatherND", &["empty", "at"], "y"))?, (1, 0.0));
    Ok(())
}

#[cfg(target_os = "linux")]
fn a_model_past_a_limit_is_refused_in_little_memory() -> Outcome {
    use std::fs;

    use crate::kit::external;
    use test_support::footprint;
    use test_support::graphs::tensor_header;

    if let Some(outcome) = footprint::serve(|path| Model::load(path, &Device::cpu()).map(drop)) {
        return outcome;
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.onnx");
    let measure = || footprint::of(Suite::name_of(&a_model_past_a_limit_is_refused_in_little_memory), &path);
    fs::write(folder.path().join("w.bin"), vec![0; 1 << 20])?;
    fs::File::create(folder.path().join("large.bin"))?.set_len(32 << 20)?;

    let empties = |field, count| Message(Message::default().bytes(field, []).0.repeat(count));
    let (start, ones) = (|| call("f0", "x", "y"), |count| Message::default().bytes(8, vec![1; count]));
    let names: Vec<String> = (0..1000).map(|number| number.to_string()).collect();
    let split = node("Split", &["x"], &names.iter().map(String::as_str).collect::<Vec<_>>());
    let weight = || tensor_header("w", DType::U8, &[100_000]).bytes(9, vec![0; 100_000]);
    let with_weight = Graph::default().initializer(weight()).output("w", DType::U8);
    let choice = node("If", &["x"], &["y"]).graph("then_branch", with_weight.clone()).graph("else_branch", with_weight);
    let sharing = names.iter().map(|name| external(name, &[1 << 18], &[("location", "w.bin")]));
    let cases = [
        (Graph(empties(1, 4_000_000)).model(13), "1000000 nodes"),
        (doubling(18, start(), vec![negation()]), "nodes, the most for a file of"),
        (padded(doubling(28, start(), vec![negation()]), 1 << 20), "1000000 nodes"),
        (doubling(10, start(), vec![negation(), split.clone()]), "values, the most for a file of"),
        (padded(doubling(12, start(), vec![negation(), split]), 1 << 20), "2000000 values"),
        (doubling(10, start(), vec![negation().named(&"n".repeat(100_000))]), "functions, the most for a file of"),
        (Graph::default().node(Node(empties(5, 4_000_000))).model(13), "256 attributes"),
        (Graph(empties(5, 5_000_001)).model(13), "1000000 stored tensors"),
        (Graph(empties(11, 5_000_001)).model(13), "5000000 names"),
        (
            x_to_y().node(node("Transpose", &["x"], &["y"]).attribute("perm", 7, ones(20 << 20))).model(13),
            "5000000 names",
        ),
        (padded(doubling(12, start(), vec![negation().named(&"n".repeat(100_000))]), 1 << 20), "268435456 bytes"),
        (
            doubling(
                12,
                start().attribute("list", 7, ones(10_000)),
                vec![with_list(node("Transpose", &["x"], &["y"]), "perm")],
            ),
            "inlined functions",
        ),
        (Graph(Message::default().bytes(15, sparse(1 << 30))).model(13), "weights would take"),
        // Using one element of a large external file must not raise the limit enough to admit the sparse tensor.
        (
            Graph(Message::default().bytes(15, sparse(1 << 30)))
                .initializer(external("w", &[1], &[("location", "large.bin")]))
                .model(13),
            "weights would take",
        ),
        (
            doubling(
                12,
                start(),
                vec![
                    negation(),
                    node("Constant", &[], &["w"]).attribute("value", 4, Message::default().bytes(5, weight())),
                ],
            ),
            "weights would take",
        ),
        (doubling(12, start(), vec![choice]), "weights would take"),
        (sharing.fold(Graph::default(), Graph::initializer).model(13), "weights would take"),
    ];
    for (model, words) in cases {
        fs::write(&path, model)?;
        measure()?.assert_refused(&["Unsupported", words], 64);
    }

    // The model's only field is an opset of a gigabyte of zeros. The file is sparse, so it takes no room on the disk.
    fs::write(&path, Message::default().varint(8 << 3 | 2).varint(1 << 30))?;
    fs::File::options().write(true).open(&path)?.set_len(2 << 30)?;
    measure()?.assert_refused(&["Unsupported", "134217728 bytes"], 16);
    Ok(())
}

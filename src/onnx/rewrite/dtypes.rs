//! Works out each value's dtype from those of the inputs and the constants.
//!
//! The types that a file declares for other values are not used. Nothing checks them, and tools that convert a model
//! to F16 often leave them as they were.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

use crate::DType::{self, Bool, I32, I64, U8};
use crate::onnx::graph::{Action, Block, Graph, Node, Value};

/// The operators whose first output has the dtype of their first input.
static LIKE_FIRST_INPUT: LazyLock<FxHashSet<&str>> = LazyLock::new(|| {
    let names = "\
        Abs Acos Acosh Add And Asin Asinh Atan Atanh Attention AveragePool BatchNormalization BitShift BitwiseAnd \
        BitwiseNot BitwiseOr BitwiseXor Ceil Celu Clip Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout \
        Einsum Elu Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool \
        GlobalMaxPool GridSample GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization LRN \
        LeakyRelu Log LogSoftmax LpNormalization MatMul Max MaxPool Mean Min Mish Mod Mul Neg Not Or PRelu Pad Pow \
        Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd \
        ReduceSum ReduceSumSquare Relu Reshape Resize RotaryEmbedding Round ScatterElements ScatterND Selu Sigmoid \
        Sign Sin Sinh Slice Softmax Softplus Softsign SpaceToDepth Sqrt Squeeze Sub Sum Swish Tan Tanh Tile TopK \
        Transpose Trilu Unsqueeze Upsample Xor";
    names.split_whitespace().collect()
});

/// Fills in [`Value::inferred_dtype`].
pub(super) fn apply(graph: &mut Graph, main: &Block) {
    for value in &mut graph.values {
        value.inferred_dtype = value.constant.as_ref().map(|constant| constant.dtype());
    }
    for &id in &main.inputs {
        let input = &mut graph.values[id];
        // A run checks what it is given against the declared dtype. A default is not checked.
        let agrees = |dtype: &DType| input.default.as_ref().is_none_or(|default| default.dtype() == *dtype);
        input.inferred_dtype = input.dtype.filter(agrees);
    }
    infer_block(&mut graph.values, main);
}

fn infer_block(values: &mut [Value], block: &Block) {
    for node in &block.nodes {
        let inputs: Vec<Option<DType>> = node.inputs.iter().map(|id| values[(*id)?].inferred_dtype).collect();
        let outputs = match &node.action {
            Action::Operator(_) => (0..node.outputs.len()).map(|output| of_operator(node, &inputs, output)).collect(),
            Action::If(branches) => {
                branches.iter().for_each(|branch| infer_block(values, branch));
                let [first, second] = branches.each_ref().map(|branch| of_outputs(values, branch));
                first.into_iter().zip(second).map(|(first, second)| common(&[first, second])).collect()
            }
            Action::Loop(body) => of_loop(values, body, inputs.get(2..).unwrap_or_default()),
        };
        for (id, dtype) in node.outputs.iter().zip(outputs) {
            id.iter().for_each(|&id| values[id].inferred_dtype = dtype);
        }
    }
}

fn of_outputs(values: &[Value], block: &Block) -> Vec<Option<DType>> {
    block.outputs.iter().map(|&id| values[id].inferred_dtype).collect()
}

/// The dtypes of a loop's outputs. The body is taken to keep the dtypes that it carries, which is then checked.
fn of_loop(values: &mut [Value], body: &Block, carried: &[Option<DType>]) -> Vec<Option<DType>> {
    for (&id, &dtype) in body.inputs.iter().zip([Some(I64), Some(Bool)].iter().chain(carried)) {
        values[id].inferred_dtype = dtype;
    }
    infer_block(values, body);
    let mut outputs: Vec<Option<DType>> = of_outputs(values, body).into_iter().skip(1).collect();
    if carried.iter().zip(&outputs).any(|(first, next)| first.is_some() && first != next) {
        forget(values, body);
        return Vec::new();
    }
    // A loop of no turns gives back what it was given.
    outputs.iter_mut().zip(carried).for_each(|(output, &first)| *output = first);
    outputs
}

fn forget(values: &mut [Value], block: &Block) {
    let outputs = block.nodes.iter().flat_map(|node| node.outputs.iter().flatten());
    block.inputs.iter().chain(outputs).for_each(|&id| values[id].inferred_dtype = None);
    block.nodes.iter().flat_map(Node::blocks).for_each(|inner| forget(values, inner));
}

fn common(dtypes: &[Option<DType>]) -> Option<DType> {
    let first = *dtypes.first()?;
    first.filter(|_| dtypes.iter().all(|&dtype| dtype == first))
}

/// `None` is always safe: it only keeps a cast of this output in the graph.
fn of_operator(node: &Node, inputs: &[Option<DType>], output: usize) -> Option<DType> {
    let input = |index: usize| *inputs.get(index)?;
    let has_input = |index: usize| node.inputs.get(index).is_some_and(Option::is_some);
    // An `output_dtype` of 0 stands for none, and is not a dtype.
    let attribute = |name: &str| node.attributes.dtype(name).ok().flatten();
    match (node.op_type.as_str(), output) {
        ("Equal" | "Greater" | "GreaterOrEqual" | "IsInf" | "IsNaN" | "Less" | "LessOrEqual", _) => Some(Bool),
        ("ArgMax" | "ArgMin" | "NonMaxSuppression" | "NonZero" | "Shape" | "Size", _) => Some(I64),
        ("MaxPool" | "TopK", 1) => Some(I64),
        ("ConvInteger" | "MatMulInteger", _) => Some(I32),
        ("Cast", _) => attribute("to"),
        ("CastLike" | "RMSNormalization", _) | ("LayerNormalization", 0) => input(1),
        // An empty input of another dtype is skipped, as in a cache that starts from `torch.tensor([])`.
        ("Concat", _) => common(inputs),
        ("ConstantOfShape", _) => Some(node.attributes.tensor("value").ok()?.map_or(DType::F32, |value| value.dtype())),
        ("DequantizeLinear", _) => attribute("output_dtype").or(input(1)),
        ("DynamicQuantizeLinear", 1) => input(0),
        ("DynamicQuantizeLinear", _) => Some(U8),
        ("EyeLike", _) => attribute("dtype").or(input(0)),
        ("OneHot", _) => input(2),
        ("QLinearMatMul", _) => input(7),
        ("QuantizeLinear", _) if has_input(2) => input(2),
        ("QuantizeLinear", _) => attribute("output_dtype").or(Some(U8)),
        ("Where", _) => common(inputs.get(1..)?),
        ("Attention", 1) | ("GRU" | "LSTM" | "Split", _) => input(0),
        ("Attention", 2) => input(2),
        (op_type, 0) if LIKE_FIRST_INPUT.contains(op_type) => input(0),
        _ => None,
    }
}

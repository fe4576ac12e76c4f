//! Translates subgroup operations to warp intrinsics. The generated variable `lanes` is the mask of the threads that
//! take part, which `convergence` maintains.

use naga::{BinaryOperator, CollectiveOperation, Direction, GatherMode, MathFunction, SubgroupOperation};

use super::function::{FunctionWriter, Operand};
use super::operators;
use super::text::fill;
use super::types::Shape;
use super::unit::Typed;
use crate::Result;
use crate::kernel::ScalarType;

pub(super) const WARP: u64 = 32;
/// A thread's lane in its warp.
pub(super) const LANE: &str = "threadIdx.x % 32u";

/// The code for the mask of all lanes in the calling thread's warp. A block's last warp may be partial.
pub(super) fn all_lanes(threads: u64) -> String {
    match threads % WARP {
        0 => "~0u".into(),
        last => format!("threadIdx.x < {}u ? ~0u : {:#x}u", threads - last, (1_u32 << last) - 1),
    }
}

/// The C type in which a value is shuffled between lanes.
fn carrier(kind: ScalarType) -> &'static str {
    if kind == ScalarType::F16 { "float" } else { kind.c() }
}

fn word(code: impl Into<String>) -> Typed {
    Typed { code: code.into(), shape: Shape { kind: ScalarType::U32, size: 1 } }
}

impl FunctionWriter<'_, '_> {
    pub fn ballot(&mut self, predicate: Option<Operand>, result: Operand) -> Result<()> {
        let votes = match predicate {
            Some(predicate) => format!("__ballot_sync(lanes, {})", self.value(predicate)?),
            None => "lanes".into(),
        };
        let vector = self.type_name_of(result)?;
        self.warp_intrinsic(result, &format!("{vector}{{{votes}, 0u, 0u, 0u}}"))
    }

    pub fn gather(&mut self, mode: GatherMode, argument: Operand, result: Operand) -> Result<()> {
        let mut lane_and = |formula: &str, index| Ok::<_, crate::Error>(fill(formula, &[LANE, &self.value(index)?]));
        let source = match mode {
            GatherMode::BroadcastFirst => "unsigned(__ffs(int(lanes)) - 1)".into(),
            GatherMode::Broadcast(index) | GatherMode::Shuffle(index) => lane_and("$1", index)?,
            GatherMode::ShuffleDown(distance) => lane_and("$0 + $1", distance)?,
            GatherMode::ShuffleUp(distance) => lane_and("$0 - $1", distance)?,
            GatherMode::ShuffleXor(mask) => lane_and("$0 ^ $1", mask)?,
            GatherMode::QuadBroadcast(index) => lane_and("($0 & ~3u) | $1", index)?,
            GatherMode::QuadSwap(Direction::X) => fill("$0 ^ 1u", &[LANE]),
            GatherMode::QuadSwap(Direction::Y) => fill("$0 ^ 2u", &[LANE]),
            GatherMode::QuadSwap(Direction::Diagonal) => fill("$0 ^ 3u", &[LANE]),
        };
        let value = self.typed(argument)?;
        let (shape, formula) =
            (value.shape, format!("__shfl_sync($1, {}($0), int($2 % 32u))", carrier(value.shape.kind)));
        let code = self.unit.each_component("shuffle", &formula, &[value, word("lanes"), word(source)], shape);
        self.warp_intrinsic(result, &code)
    }

    pub fn reduce_or_scan(
        &mut self,
        op: SubgroupOperation,
        extent: CollectiveOperation,
        argument: Operand,
        result: Operand,
    ) -> Result<()> {
        let value = self.typed(argument)?;
        let shape = value.shape;
        let binary = |op| Some(operators::binary(op, shape.kind));
        let formula = match op {
            SubgroupOperation::All => {
                return self.warp_intrinsic(result, &fill("__ballot_sync(lanes, $0) == lanes", &[value.code]));
            }
            SubgroupOperation::Any => {
                return self.warp_intrinsic(result, &fill("__ballot_sync(lanes, $0) != 0u", &[value.code]));
            }
            SubgroupOperation::Add => binary(BinaryOperator::Add),
            SubgroupOperation::Mul => binary(BinaryOperator::Multiply),
            SubgroupOperation::And => binary(BinaryOperator::And),
            SubgroupOperation::Or => binary(BinaryOperator::InclusiveOr),
            SubgroupOperation::Xor => binary(BinaryOperator::ExclusiveOr),
            SubgroupOperation::Min => operators::math(MathFunction::Min, shape.kind),
            SubgroupOperation::Max => operators::math(MathFunction::Max, shape.kind),
        };
        let (stem, formula) = formula.ok_or_else(|| self.unit.refuse_variant("subgroup operation", &op))?;
        let (name, body) = collective(extent, shape.kind, &formula, u8::from(op == SubgroupOperation::Mul));
        let code = self.unit.each_component(&format!("{name}_{stem}"), &body, &[value, word("lanes")], shape);
        self.warp_intrinsic(result, &code)
    }

    /// Evaluates a warp intrinsic exactly here. It cannot be left pending, since the other lanes wait for this one.
    pub fn warp_intrinsic(&mut self, result: Operand, code: &str) -> Result<()> {
        self.has_effects = true;
        self.flush_pending()?;
        self.name(result, code)
    }
}

/// The name and body of a helper that reduces or scans `$0` over the lanes in the mask `$1`.
///
/// A full warp takes five shuffles. With any other mask, the active lanes are visited in turn, since a shuffle must not
/// read an inactive lane.
fn collective(extent: CollectiveOperation, kind: ScalarType, formula: &str, identity: u8) -> (&'static str, String) {
    let (ty, carrier, add) = (kind.c(), carrier(kind), fill(formula, &["other", "total"]));
    let steps = "for (int step = 1; step < 32; step *= 2)";
    let scan = format!(
        "{steps} {{ const {ty} other = __shfl_up_sync(~0u, {carrier}(total), step); if (lane >= step) total = {add}; }}"
    );
    let (name, whole, counts) = match extent {
        CollectiveOperation::Reduce => (
            "reduce",
            format!("{steps} {{ const {ty} other = __shfl_xor_sync(~0u, {carrier}(total), step); total = {add}; }}"),
            "true",
        ),
        CollectiveOperation::InclusiveScan => ("inclusive", scan, "k <= lane"),
        CollectiveOperation::ExclusiveScan => (
            "exclusive",
            format!(
                "{scan} total = __shfl_up_sync(~0u, {carrier}(total), 1); if (lane == 0) total = {ty}({identity});"
            ),
            "k < lane",
        ),
    };
    let lane =
        if extent == CollectiveOperation::Reduce { String::new() } else { format!("const int lane = int({LANE}); ") };
    let body = format!(
        "{lane}{ty} total = $0;\n    \
         if ($1 == ~0u) {{ {whole} return total; }}\n    \
         total = {ty}({identity});\n    \
         for (unsigned rest = $1; rest != 0u; rest &= rest - 1u) {{\n        \
         const int k = __ffs(int(rest)) - 1; const {ty} other = __shfl_sync($1, {carrier}($0), k);\n        \
         if ({counts}) total = rest == $1 ? other : {ty}({add});\n    \
         }}\n    return total;"
    );
    (name, body)
}

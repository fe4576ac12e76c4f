//! Translates control flow that contains subgroup operations.
//!
//! CUDA's warp intrinsics need the mask of the threads that take part. CUDA does not promise that a warp stays
//! converged, so `__activemask` cannot supply it. The generated code therefore keeps a variable, `lanes`, which is the
//! mask of the threads that took the same path:
//!
//! 1. A branch narrows `lanes` with a ballot on its condition.
//! 2. Each `if`, `switch` and loop is a *region* with a single exit label, which all of its threads reach.
//! 3. A thread that breaks, continues or returns records that in the variable `jump`, and goes from exit to exit until
//!    it reaches the jump's target. At each exit, a ballot removes such threads from `lanes`.
//!
//! A construct with no subgroup operation in it, and no jump out of it, is translated as usual.

use naga::{Barrier, Block, Expression, Handle, Statement, SwitchCase};

use super::function::{Callee, FunctionWriter};
use super::text::operand;
use super::unit::case_value;
use crate::Result;
use crate::kernel::user::blocks;

const SAME_PATH: &str = "__device__ inline unsigned same_path(unsigned lanes, bool way) {\n    \
    const unsigned votes = __ballot_sync(lanes, way);\n    \
    return way ? votes : lanes & ~votes;\n}";

/// The value of the generated variable `jump` in a thread that is leaving a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Jump {
    Break = 1,
    Continue,
    Return,
}

impl Jump {
    const ALL: [Self; 3] = [Self::Break, Self::Continue, Self::Return];

    /// Whether `statement` contains such a jump whose target is outside the statement.
    pub fn leaves(self, statement: &Statement) -> bool {
        match (statement, self) {
            (Statement::Break, Self::Break)
            | (Statement::Continue, Self::Continue)
            | (Statement::Return { .. }, Self::Return) => true,
            (Statement::Switch { .. }, Self::Break) | (Statement::Loop { .. }, Self::Break | Self::Continue) => false,
            _ => inner_statements(statement).any(|inner| self.leaves(inner)),
        }
    }

    fn any_leaves(statement: &Statement) -> bool {
        Self::ALL.iter().any(|jump| jump.leaves(statement))
    }
}

fn inner_statements(statement: &Statement) -> impl Iterator<Item = &Statement> {
    blocks(statement).into_iter().flatten()
}

/// Whether `statement` has a subgroup operation in it, or in what it calls.
pub(super) fn needs_lanes(statement: &Statement, callees: &[Callee]) -> bool {
    match *statement {
        Statement::SubgroupBallot { .. }
        | Statement::SubgroupGather { .. }
        | Statement::SubgroupCollectiveOperation { .. } => true,
        Statement::ControlBarrier(flags) | Statement::MemoryBarrier(flags) => flags.contains(Barrier::SUB_GROUP),
        Statement::Call { function, .. } => callees[function.index()].takes_lanes,
        _ => inner_statements(statement).any(|inner| needs_lanes(inner, callees)),
    }
}

impl FunctionWriter<'_, '_> {
    /// Writes the body of a function that takes `lanes`. `result` is its return type, if it has one.
    pub fn tracked_body(&mut self, result: Option<&str>) -> Result<()> {
        self.line("unsigned jump = 0u;");
        if let Some(ty) = result {
            self.line(&format!("{ty} result = {{}};"));
        }
        self.scope(|writer| writer.statements(&writer.function.body))?;
        self.effect(if result.is_some() { "return result;" } else { "return;" })
    }

    /// Writes a statement that is directly in a region.
    pub fn tracked_statement(&mut self, statement: &Statement) -> Result<()> {
        let is_left = Jump::any_leaves(statement);
        if !is_left && !needs_lanes(statement, &self.unit.callees) {
            let exit = self.exit.take();
            let written = self.plain_statement(statement);
            self.exit = exit;
            return written;
        }
        match *statement {
            Statement::Break => self.jump(Jump::Break),
            Statement::Continue => self.jump(Jump::Continue),
            Statement::Return { value } => {
                if let Some(value) = value {
                    let value = self.value(value)?;
                    self.effect(&format!("result = {value};"))?;
                }
                self.jump(Jump::Return)
            }
            Statement::If { condition, ref accept, ref reject } => self.region(None, is_left, |writer| {
                let condition = writer.split_on(condition)?;
                writer.branch(condition, accept, reject)
            }),
            Statement::Switch { selector, ref cases } => {
                let selector = self.stable_value(selector)?;
                self.region(Some(Jump::Break), is_left, |writer| writer.tracked_cases(&selector, cases))
            }
            Statement::Loop { ref body, ref continuing, break_if } => {
                self.region(Some(Jump::Break), is_left, |writer| writer.tracked_loop(body, continuing, break_if))
            }
            _ => self.plain_statement(statement),
        }
    }

    /// Writes a block with an exit label after it, which jumps from inside the block go to.
    fn scope(&mut self, inside: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let label = self.new_name("exit");
        let outer = self.exit.replace(label.clone());
        self.effect("{")?;
        inside(self)?;
        self.effect("}")?;
        self.line(&format!("{label}:;"));
        self.exit = outer;
        Ok(())
    }

    /// Writes a region, and restores `lanes` after it. `ends` is the jump whose target is this region's exit. `is_left`
    /// says that other jumps may pass through that exit, and go on to the enclosing region's.
    fn region(
        &mut self,
        ends: Option<Jump>,
        is_left: bool,
        inside: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let entered = self.new_name("entered");
        self.effect(&format!("const unsigned {entered} = lanes;"))?;
        self.scope(inside)?;
        if let Some(jump) = ends {
            self.line(&format!("if (jump == {}u) jump = 0u;", jump as u8));
        }
        if !is_left {
            return self.effect(&format!("lanes = {entered};"));
        }
        self.line(&format!("lanes = __ballot_sync({entered}, jump == 0u);"));
        self.effect(&format!("if (jump != 0u) {}", self.leave()))
    }

    fn leave(&self) -> String {
        format!("goto {};", self.exit.as_deref().unwrap_or_default())
    }

    fn jump(&mut self, jump: Jump) -> Result<()> {
        self.effect(&format!("jump = {}u; {}", jump as u8, self.leave()))
    }

    /// Narrows `lanes` to the threads that agree with this one on `condition`.
    fn split(&mut self, condition: &str) -> Result<()> {
        self.unit.define(SAME_PATH);
        self.effect(&format!("lanes = same_path(lanes, {condition});"))
    }

    fn split_on(&mut self, condition: Handle<Expression>) -> Result<String> {
        let condition = self.stable_value(condition)?;
        self.split(&condition)?;
        Ok(condition)
    }

    fn tracked_cases(&mut self, selector: &str, cases: &[SwitchCase]) -> Result<()> {
        let mut default: &[Statement] = &[];
        // In WGSL only a case with no statements falls through.
        for clause in cases.split_inclusive(|case| !case.fall_through) {
            let body = &clause[clause.len() - 1].body;
            let values: Option<Vec<String>> = clause.iter().map(|case| case_value(case.value)).collect();
            let Some(values) = values else {
                default = body;
                continue;
            };
            let tests: Vec<String> = values.iter().map(|value| format!("{} == {value}", operand(selector))).collect();
            let condition = tests.join(" || ");
            self.split(&condition)?;
            self.line(&format!("if ({condition}) {{"));
            self.statements(body)?;
            self.line(&self.leave());
            self.line("}");
        }
        self.statements(default)
    }

    fn tracked_loop(&mut self, body: &Block, continuing: &Block, break_if: Option<Handle<Expression>>) -> Result<()> {
        self.effect("while (true) {")?;
        // The statements before the first `continue` are outside its region, so the continuing block sees their
        // variables.
        let first_jump = body.iter().position(|statement| Jump::Continue.leaves(statement)).unwrap_or(body.len());
        let (opening, rest) = body.split_at(first_jump);
        self.statements(opening)?;
        if !rest.is_empty() {
            let is_left = rest.iter().any(|statement| Jump::Break.leaves(statement) || Jump::Return.leaves(statement));
            self.region(Some(Jump::Continue), is_left, |writer| writer.statements(rest))?;
        }
        self.statements(continuing)?;
        if let Some(condition) = break_if {
            let condition = self.split_on(condition)?;
            self.line(&format!("if ({condition}) break;"));
        }
        self.effect("}")
    }
}

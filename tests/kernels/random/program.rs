//! Generates a random WGSL program that terminates quickly, and that has no undefined or implementation-defined result.
//!
//! The program calls `note(value)` on the variables of each block as the block ends. `note` folds them into a hash that
//! the invocation writes out, so that a wrong intermediate value shows in the output.

use super::Random;

pub const INVOCATIONS: usize = 192;
/// The number of output words per invocation. The first is the hash of all the values passed to `note`.
pub const SLOTS: usize = 4;
/// Roughly the most statements that one invocation may execute in a function. It keeps the program well below the
/// 65,535 iterations after which lavapipe ends a loop.
const BUDGET: usize = 3000;

/// A generated shader, with the inputs and the grid to run it on.
pub struct RandomProgram {
    pub source: String,
    pub inputs: Vec<u32>,
    pub params: [u32; 4],
    pub workgroups: u32,
}

impl RandomProgram {
    pub fn new(seed: u64, has_subgroups: bool) -> Self {
        let mut random = Random::new(seed);
        // A workgroup of four invocations is a single subgroup on any device, so results do not depend on the subgroup
        // size.
        let threads = if has_subgroups { 4 } else { random.pick(&[1, 12, 32, 64, 96, 192]) };
        let inputs = (0..INVOCATIONS).map(|_| super::number(&mut random)).collect();
        let params = [(); 4].map(|()| super::number(&mut random));
        let mut generator = Generator { random, has_subgroups, text: PRELUDE.into(), ..Generator::default() };
        for _ in 0..generator.random.below(4) {
            generator.function();
        }
        generator.main(threads);
        Self { source: generator.text, inputs, params, workgroups: INVOCATIONS as u32 / threads }
    }
}

const PRELUDE: &str = "\
@group(0) @binding(0) var<storage> inputs: array<u32>;
@group(0) @binding(1) var<uniform> params: vec4u;
@group(0) @binding(2) var<storage, read_write> out: array<u32>;
struct Pair { word: u32, both: vec2u }
var<private> notes: u32;
var<private> base: u32;
fn note(word: u32) { notes = (notes ^ (notes >> 15u)) * 0x2c1b3c6du + word; }
";

/// The names and jumps that are available to the next statement.
#[derive(Clone, Default)]
pub(super) struct Scope {
    /// Expressions of type u32 that are not constant.
    pub values: Vec<String>,
    /// Variables of type u32.
    pub variables: Vec<String>,
    /// Arrays and vectors of u32, with their lengths.
    pub lists: Vec<(String, usize)>,
    depth: usize,
    /// An upper bound on how often the enclosing loops execute a statement in this scope.
    repeats: usize,
    can_break: bool,
    can_continue: bool,
    in_continuing: bool,
    in_main: bool,
}

/// The state of the generator: the source so far, and the budgets that bound the rest.
#[derive(Default)]
pub(super) struct Generator {
    pub random: Random,
    pub scope: Scope,
    has_subgroups: bool,
    text: String,
    /// For each finished function, an upper bound on the statements that one call executes.
    costs: Vec<usize>,
    /// The same bound for the current function so far.
    cost: usize,
    /// How many more statements the current function may get before nesting stops. A call counts as three.
    room: usize,
    /// A counter that makes variable names unique.
    names: usize,
}

impl Generator {
    fn line(&mut self, text: &str) {
        self.text += &format!("{}{text}\n", "    ".repeat(self.scope.depth));
    }

    fn name(&mut self, stem: &str) -> String {
        self.names += 1;
        format!("{stem}{}", self.names)
    }

    fn begin(&mut self, values: &[&str], variable: &str, room: usize) {
        let values = values.iter().chain(&["params.x", "params.y", "params.z"]).map(|&value| value.into()).collect();
        self.scope = Scope { values, variables: vec![variable.into()], repeats: 1, ..Scope::default() };
        (self.cost, self.room) = (0, room);
    }

    fn function(&mut self) {
        self.begin(&["a", "b"], "(*p)", 12);
        self.line(&format!("fn f{}(a: u32, b: u32, p: ptr<function, u32>) -> u32 {{", self.costs.len()));
        self.block(5, |_| {}, Self::leave);
        self.line("}");
        self.costs.push(self.cost);
    }

    fn main(&mut self, threads: u32) {
        self.begin(&["id.x", "local", "group.x", "inputs[id.x]"], "own", 40);
        self.scope.in_main = true;
        self.line(&format!(
            "@compute @workgroup_size({threads})\nfn main(@builtin(global_invocation_id) id: vec3u, \
             @builtin(local_invocation_index) local: u32, @builtin(workgroup_id) group: vec3u) {{\n    \
             base = id.x * {SLOTS}u;\n    var own = inputs[id.x];"
        ));
        self.block(14, |_| {}, Self::leave);
        self.line("}");
    }

    /// Writes up to `most` statements in a new scope, which `enter` adjusts first. The block then calls `note` on every
    /// variable that it declared, and `end` writes its last statement.
    fn block(&mut self, most: usize, enter: impl FnOnce(&mut Scope), end: impl FnOnce(&mut Self)) {
        let outer = self.scope.clone();
        self.scope.depth += 1;
        enter(&mut self.scope);
        for _ in 0..most - self.random.below(most.div_ceil(2)) {
            self.statement();
        }
        let variables = self.scope.variables[outer.variables.len()..].to_vec();
        let items = |(list, length): &(String, usize)| (0..*length).map(|k| format!("{list}[{k}]")).collect::<Vec<_>>();
        let items: Vec<String> =
            self.scope.lists[outer.lists.len()..].iter().map(|list| items(list).join(" + 3u * ")).collect();
        for value in variables.iter().chain(&items) {
            self.line(&format!("note({value});"));
        }
        end(self);
        self.scope = outer;
    }

    /// Writes the statement that returns from the current function.
    fn leave(&mut self) {
        let line = match self.scope.in_main {
            true => "note(own); out[base] = notes; return;".into(),
            false => format!("return {};", self.word(2)),
        };
        self.line(&line);
    }

    /// Often ends a branch with a jump.
    fn maybe_jump(&mut self) {
        match self.random.below(10) {
            0 | 1 if self.scope.can_break => self.line("break;"),
            2 | 3 if self.scope.can_continue => self.line("continue;"),
            // `main` returns early only from deep nesting, since otherwise little of the program would run.
            4 if !self.scope.in_continuing && (!self.scope.in_main || self.scope.depth > 3) => self.leave(),
            _ => {}
        }
    }

    fn statement(&mut self) {
        self.cost += self.scope.repeats;
        self.room = self.room.saturating_sub(1);
        let can_nest = self.room > 0 && self.scope.depth < 6;
        match self.random.below(20) {
            0..4 if can_nest => self.branch(),
            4..7 if can_nest && self.cost + 40 * self.scope.repeats < BUDGET => self.repeat(),
            7 if can_nest => self.switch(),
            8..11 => self.declare(),
            11..14 if self.has_subgroups => {
                let name = self.random.pick(&["Add", "Xor", "Max", "InclusiveAdd", "ExclusiveAdd", "BroadcastFirst"]);
                let value = self.word(1);
                self.line(&format!("note(subgroup{name}({value}));"));
            }
            _ => self.assign(),
        }
    }

    fn declare(&mut self) {
        let (name, a, b) = (self.name("v"), self.word(3), self.operand(1));
        let line = match self.random.below(7) {
            0 => {
                self.scope.values.push(name.clone());
                format!("let {name} = {a};")
            }
            1 => {
                self.scope.lists.push((name.clone(), 5));
                format!("var {name}: array<u32, 5>; {name}[{a} % 5u] = {b};")
            }
            2 => {
                self.scope.lists.push((name.clone(), 3));
                format!("var {name} = {}({a}, {b}, 1u);", self.random.pick(&["array", "vec3"]))
            }
            3 => {
                self.scope.variables.push(format!("{name}.word"));
                self.scope.lists.push((format!("{name}.both"), 2));
                format!("var {name} = Pair({b}, vec2({a}));")
            }
            kind => {
                self.scope.variables.push(name.clone());
                format!("var {name} = {};", if kind == 4 { b } else { a })
            }
        };
        self.line(&line);
    }

    fn assign(&mut self) {
        let (place, value) = (self.place(), self.word(3));
        let line = match self.random.below(8) {
            0 => format!("note({value});"),
            1 => format!("out[base + 1u + {} % {}u] += {value};", self.word(1), SLOTS - 1),
            _ => format!("{place} {}= {value};", self.random.pick(&["", "", "+", "+", "-", "^", "*", "|"])),
        };
        self.line(&line);
    }

    /// Returns a call of an earlier function, if there is one and the budget allows it.
    pub fn call(&mut self) -> Option<String> {
        let callee = self.random.below(self.costs.len().max(1));
        let cost = self.cost + self.costs.get(callee)? * self.scope.repeats;
        if cost > BUDGET || self.room < 3 {
            return None;
        }
        (self.cost, self.room) = (cost, self.room - 3);
        let variable = self.random.pick(&self.scope.variables);
        Some(format!("f{callee}({}, {}, &{variable})", self.word(1), self.operand(1)))
    }

    fn branch(&mut self) {
        let mut opening = "if";
        loop {
            let condition = self.condition(2);
            self.line(&format!("{opening} {condition} {{"));
            self.block(3, |_| {}, Self::maybe_jump);
            match self.random.below(5) {
                0 => opening = "} else if",
                1 | 2 => {
                    self.line("} else {");
                    self.block(2, |_| {}, |_| {});
                    break;
                }
                _ => break,
            }
        }
        self.line("}");
    }

    fn switch(&mut self) {
        let selector = self.word(2);
        self.line(&format!("switch {selector} % 6u {{"));
        // WGSL does not define whether invocations that match different values of one clause run together, so programs
        // with subgroup operations get one value per clause.
        let clauses: &[&[&str]] = match self.has_subgroups {
            true => &[&["case 0u", "case 1u", "case 2u", "case 3u", "case 4u", "default"]],
            false => &[&["case 0u, 3u", "default", "case 1u"], &["case 2u", "case 4u, default"], &["default"]],
        };
        for clause in self.random.pick(clauses) {
            self.line(&format!("{clause}: {{"));
            self.block(2, |scope| scope.can_break = true, Self::maybe_jump);
            self.line("}");
        }
        self.line("}");
    }

    /// A loop of at most 5 iterations, counted by a variable that nothing else changes.
    fn repeat(&mut self) {
        let counter = self.name("k");
        let outer = self.scope.repeats;
        self.scope.repeats *= 6;
        let limit = match self.random.below(3) {
            0 => format!("{}u", 1 + self.random.below(4)),
            _ => format!("{} % 5u", self.word(1)),
        };
        let enter = |scope: &mut Scope| {
            scope.values.push(counter.clone());
            (scope.can_break, scope.can_continue) = (true, true);
        };
        match self.random.below(3) {
            0 => {
                self.line(&format!("for (var {counter} = 0u; {counter} < {limit}; {counter}++) {{"));
                self.block(4, enter, |_| {});
            }
            1 => {
                self.line(&format!("var {counter} = 0u; while {counter} < {limit} {{ {counter}++;"));
                self.block(4, enter, |_| {});
            }
            _ => {
                self.line(&format!("var {counter} = 0u; loop {{"));
                self.block(4, enter, |_| {});
                self.line("continuing {");
                let enter = |scope: &mut Scope| {
                    (scope.can_break, scope.can_continue, scope.in_continuing) = (false, false, true)
                };
                self.block(2, enter, |_| {});
                self.line(&format!("{counter}++; break if {counter} > {limit}; }}"));
            }
        }
        self.line("}");
        self.scope.repeats = outer;
    }
}

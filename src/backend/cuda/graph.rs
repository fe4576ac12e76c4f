//! A CUDA graph of consecutive commands, which one driver call launches.
//!
//! A graph is made by capturing the commands on their stream. It remembers them, so that it can launch later commands
//! of the same shapes after updating only the nodes whose grids or arguments differ.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{
    CUgraph_st, CUgraphExec_st, CUgraphNode, CUgraphNode_st, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use super::code::Code;
use super::command::{Action, Command};
use super::context::{Context, Raw};
use super::probe::{Functions, GraphFunctions};

pub(super) struct Graph {
    context: &'static Context,
    functions: &'static GraphFunctions,
    /// The captured graph. It is kept because an update names one of its nodes.
    captured: Raw<CUgraph_st>,
    executable: Raw<CUgraphExec_st>,
    /// The commands that `executable` holds now, which keep their modules and cuBLAS's handle alive. A kernel has its
    /// node beside it.
    commands: Vec<(Command, Raw<CUgraphNode_st>)>,
}

impl Graph {
    /// Captures and instantiates `commands`, and runs none of them. After a failure the stream is as it was.
    ///
    /// # Safety
    /// The commands must have been submitted to `stream`, whose context must be current. No other thread may use the
    /// stream during the call.
    pub unsafe fn capture(
        context: &'static Context,
        functions: &'static GraphFunctions,
        stream: CUstream,
        commands: &[Command],
    ) -> Result<Self, Code> {
        let (captured, executable) = (Raw(null_mut()), Raw(null_mut()));
        let mut graph = Self { context, functions, captured, executable, commands: Vec::with_capacity(commands.len()) };
        let driver: &Functions = &context.driver.functions;
        // The other modes would forbid allocations during the capture, to cuBLAS or to every thread of the process.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the caller guarantees the context, the stream and the commands. A capture that has begun is always
        // ended, and the handles are written to valid places.
        unsafe {
            (functions.cuStreamBeginCapture_v2)(stream, mode).ok()?;
            let outcome = commands.iter().try_for_each(|command| {
                command.issue(driver, stream).ok()?;
                let is_kernel = matches!(command.action, Action::Kernel(_));
                let node = if is_kernel { latest_node(functions, stream)? } else { null_mut() };
                graph.commands.push((command.clone(), Raw(node)));
                Ok(())
            });
            let ended = (functions.cuStreamEndCapture)(stream, &mut graph.captured.0).ok();
            outcome.and(ended)?;
            (functions.cuGraphInstantiateWithFlags)(&mut graph.executable.0, graph.captured.0, 0).ok()?;
        }
        Ok(graph)
    }

    /// Whether [`Self::update`] can turn the graph's commands into these.
    pub fn fits(&self, commands: &[Command]) -> bool {
        let fits = |((old, _), new): (&(Command, _), &Command)| match (&old.action, &new.action) {
            (Action::Kernel(old), Action::Kernel(new)) => Arc::ptr_eq(&old.module, &new.module),
            (Action::Gemm(old), Action::Gemm(new)) => old.addresses() == new.addresses() && old.shape() == new.shape(),
            _ => false,
        };
        self.commands.len() == commands.len() && self.commands.iter().zip(commands).all(fits)
    }

    /// Gives the graph's kernels the grids and arguments of `commands`. Launches that are in flight are not affected.
    ///
    /// # Safety
    /// The context must be current, and the graph must [fit](Self::fits) the commands.
    pub unsafe fn update(&mut self, commands: &[Command]) -> Result<(), Code> {
        for ((old, node), new) in self.commands.iter_mut().zip(commands) {
            let (Action::Kernel(old), Action::Kernel(new)) = (&mut old.action, &new.action) else { continue };
            let is_same = (old.grid, old.block, old.shared_bytes) == (new.grid, new.block, new.shared_bytes);
            if !is_same || old.arguments.values != new.arguments.values {
                let set = self.functions.cuGraphExecKernelNodeSetParams_v2;
                // SAFETY: the node is a launch of the same kernel, in the graph that `executable` was made from. The
                // driver copies the arguments before it returns.
                new.with_parameters(|parameters| unsafe { set(self.executable.0, node.0, parameters) }).ok()?;
                (old.grid, old.block, old.shared_bytes) = (new.grid, new.block, new.shared_bytes);
                old.arguments.values.clone_from(&new.arguments.values);
            }
        }
        Ok(())
    }

    /// # Safety
    /// The context must be current. The graph must have just been captured from, or updated to, commands that were
    /// submitted to `stream`, since older ones may refer to memory that has been freed.
    pub unsafe fn launch(&self, stream: CUstream) -> Code {
        // SAFETY: the executable graph is alive, and the caller guarantees what it refers to.
        unsafe { (self.functions.cuGraphLaunch)(self.executable.0, stream) }
    }
}

/// The node of the kernel that was captured last, on which alone the stream's next command would depend.
///
/// # Safety
/// The context must be current, and `stream` must be capturing.
unsafe fn latest_node(functions: &GraphFunctions, stream: CUstream) -> Result<CUgraphNode, Code> {
    let (mut status, mut nodes, mut edges, mut count) = (0_u32, null(), null(), 0);
    let place = std::ptr::from_mut(&mut status).cast::<CUstreamCaptureStatus>();
    // SAFETY: each pointer is null or a valid place for its result. `nodes` then has `count` elements, which stay valid
    // until the next call on the stream.
    unsafe {
        (functions.cuStreamGetCaptureInfo_v3)(
            stream,
            place,
            null_mut(),
            null_mut(),
            &mut nodes,
            &mut edges,
            &mut count,
        )
        .ok()?;
        let is_active = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
        if is_active && count == 1 { Ok(*nodes) } else { Err(Code::CAPTURE_INVALIDATED) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_current) = self.context.bind_even_if_lost() else { return };
        // SAFETY: this is the last use of both handles. The driver frees a graph that is in flight once it has run.
        // A failure is ignored here, since the next call reports it too.
        unsafe {
            if !self.executable.0.is_null() {
                let _ = (self.functions.cuGraphExecDestroy)(self.executable.0);
            }
            if !self.captured.0.is_null() {
                let _ = (self.functions.cuGraphDestroy)(self.captured.0);
            }
        }
    }
}

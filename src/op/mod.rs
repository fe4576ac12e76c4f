//! Ops.

mod limits;

pub(crate) use limits::Limits;

pub(crate) struct Op;

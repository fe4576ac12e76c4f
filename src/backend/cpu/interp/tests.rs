//! The interpreter on shaders of its own.

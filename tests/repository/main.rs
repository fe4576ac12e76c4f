//! Checks the repository's own text and the public surface: the layers, the includes, the manual and the traits.

mod includes;
mod layers;
mod manual;
mod surface;
mod tree;

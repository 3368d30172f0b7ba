//! The pages whose Rust snippets run as doc tests. `src/lib.rs` includes this under `cfg(doctest)`.

#[doc = include_str!("../../../../../README.md")]
mod readme {}

#[doc = include_str!("../../../../../docs/extending.md")]
mod extending {}

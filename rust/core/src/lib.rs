//! orlop's runtime: it carries out a plan for a Program. `docs/architecture.md` is the tour.
//!
//! Each module imports only from those above it, which `tests/test_layers.py` checks.

pub mod base;

pub mod model;

pub mod batch;

pub mod kernels;

pub mod device;

pub mod memory;

pub mod offload;

pub mod compile;

pub mod exec;

pub mod runtime;

pub use base::{Error, Result};

//! orlop's runtime: it carries out a plan for a Program. `docs/runtime.md` is the tour.

pub mod costs;
pub mod device;
mod error;
mod experts;
mod host;
pub mod kernels;
pub mod layout;
mod load;
mod lowering;
pub mod memory;
mod ops;
pub mod placement;
pub mod program;
pub mod runtime;
pub mod sampler;
mod stage;
pub mod step;
mod sys;
mod weights;

pub use error::{Error, Result};

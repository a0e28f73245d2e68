//! A feed-forward block, dense or routed to experts.

use orlop_cpu::Activation;

use super::{Addr, Input, Matrix, Target};

/// Which experts each row goes to. A *pair* is one such choice, numbered `row * used + rank`.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    pub used: usize,
    /// A `u32` expert per pair.
    pub choices: Addr,
    /// Zero, or an address per expert that is added to those of its matrices and biases. An expert
    /// whose entry is zero is computed elsewhere, and its pairs' output rows are left alone.
    pub table: Addr,
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` with no gate.
///
/// With `routing` the output has one row per pair. Without, it may be the input's own rows.
#[derive(Clone, Debug)]
pub struct FeedForward {
    pub rows: usize,
    pub input: Input,
    pub gate: Option<Matrix>,
    pub up: Matrix,
    pub down: Matrix,
    pub activation: Activation,
    pub routing: Option<Routing>,
    pub out: Target,
}

//! The operations of a Program. Each turns itself into kernels through a [`Lowering`].

mod attention;
mod conv;
mod delta_net;
mod experts;
mod feed_forward;
mod head_linear;
mod indexer;
mod linear;
mod lookup;
mod map;
mod scan;
mod streams;

use orlop_cpu::Activation;
use serde::Deserialize;

use crate::Result;
use crate::lowering::Lowering;
use crate::program::WeightId;

pub use feed_forward::Block;
pub use lookup::TableRows;

#[derive(Debug, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Op {
    Attention(attention::Attention),
    Experts(experts::Experts),
    FeedForward(feed_forward::FeedForward),
    Conv(conv::Conv),
    DeltaNet(delta_net::DeltaNet),
    Scan(scan::Scan),
    HeadLinear(head_linear::HeadLinear),
    Linear(linear::Linear),
    Indexer(indexer::Indexer),
    Lookup(lookup::Lookup),
    Map(map::Map),
    GateStreams(streams::GateStreams),
    ReadStreams(streams::ReadStreams),
    WriteStreams(streams::WriteStreams),
}

impl Op {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        step.next_op();
        match self {
            Self::Attention(op) => op.lower(step),
            Self::Experts(op) => op.lower(step),
            Self::FeedForward(op) => op.lower(step),
            Self::Conv(op) => op.lower(step),
            Self::DeltaNet(op) => op.lower(step),
            Self::Scan(op) => op.lower(step),
            Self::HeadLinear(op) => op.lower(step),
            Self::Linear(op) => op.lower(step),
            Self::Indexer(op) => op.lower(step),
            Self::Lookup(op) => op.lower(step),
            Self::Map(op) => op.lower(step),
            Self::GateStreams(op) => op.lower(step),
            Self::ReadStreams(op) => op.lower(step),
            Self::WriteStreams(op) => op.lower(step),
        }
    }
}

/// Some columns of a value.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct View {
    pub value: usize,
    pub start: usize,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Norm {
    pub weight: Option<WeightId>,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Operand {
    pub view: View,
    pub norm: Option<Norm>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Output {
    pub view: View,
    pub scale: f32,
    pub accumulate: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Projection {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    /// One float for each expert, which multiplies the product before the bias is added.
    pub scale: Option<WeightId>,
}

#[derive(Deserialize)]
#[serde(remote = "Activation", rename_all = "snake_case")]
enum ActivationName {
    Identity,
    Silu,
    Gelu,
    Relu2,
    Sigmoid,
    SwigluOai,
}

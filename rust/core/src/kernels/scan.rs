//! Recurrent layers. Each head has a matrix `S` of `key_dim` rows and `value_dim` columns, which
//! every token decays, writes to with its key and reads with its query.
//!
//! Columns never meet, so a head is stored and computed as tiles of [`TILE`] columns: a sequence's
//! state is `[head][tile][key_dim][TILE]` floats on every processor.

mod cpu;
mod runs;

use bytemuck::{Pod, Zeroable};
use orlop_cpu::Pool;

use super::delta_net::Delta;
use super::{Addr, Context, DeviceBatch, Gpu, Kernel, Kind, Launch, Rows, Unit};

pub(super) use runs::Runs;

pub const TILE: usize = 8;
/// More would not fit a warp's registers.
pub const MAX_KEY_DIM: usize = 256;
/// Each takes one tile.
const WARPS: usize = 4;

pub struct Scan {
    pub operands: Operands,
    pub rule: Rule,
    /// A multiple of 32.
    pub key_dim: usize,
    pub batch: DeviceBatch,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Operands {
    /// Several heads may share one head of `q` and `k`.
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    /// One value for each head. A token lasts `dt = softplus(step + step_bias)`, and its decay is
    /// `exp(rate * dt)`.
    pub step: Rows,
    pub state: Rows,
    pub out: Rows,
    pub step_bias: Addr,
    pub rate: Addr,
}

#[derive(Clone, Copy)]
pub enum Rule {
    Delta(Delta),
    /// `S = decay * S + k * dt * v; out = (q S + skip * v) * silu(gate)`, with one `skip` for each
    /// head. Neighbouring heads share a key head.
    Mamba {
        skip: Addr,
        gate: Rows,
    },
}

/// All that either rule needs of a token besides its vectors, worked out once for a head:
/// `S = decay * S + k * (write * v - erase * k S); out = read * q S`
#[derive(Clone, Copy)]
pub(super) struct Factors {
    pub decay: f32,
    pub write: f32,
    pub erase: f32,
    pub read: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    operands: Operands,
    strength: Rows,
    gate: Rows,
    skip: Addr,
    epsilon: f32,
    value_dim: u32,
    runs: Runs,
}

impl Scan {
    fn heads(&self) -> usize {
        self.operands.step.width as usize
    }

    fn value_dim(&self) -> usize {
        self.operands.v.width as usize / self.heads()
    }
}

impl Kernel for Scan {
    fn name(&self) -> &'static str {
        match self.rule {
            Rule::Delta(_) => "DeltaNet",
            Rule::Mamba { .. } => "Scan",
        }
    }

    unsafe fn cpu(&self, _: Context, pool: &mut Pool) {
        // SAFETY: the caller's promise.
        let (spans, heads) = (unsafe { Runs::on_cpu(&self.batch) }, self.heads());
        // SAFETY: the caller's promise; spans are of different sequences.
        pool.for_each(spans.len() * heads, |task| unsafe {
            cpu::head(self, spans[task / heads], task % heads);
        });
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let (operands, value_dim) = (self.operands, self.value_dim());
        let mut params = Params { operands, value_dim: value_dim as u32, ..Params::zeroed() };
        match self.rule {
            Rule::Delta(delta) => {
                (params.strength, params.epsilon) = (delta.strength, delta.epsilon)
            }
            Rule::Mamba { skip, gate } => (params.skip, params.gate) = (skip, gate),
        }
        let unit = Unit::new("scan.cu")
            .define("DELTA", u8::from(matches!(self.rule, Rule::Delta(_))))
            .define("KEY_DIM", self.key_dim);
        let name = if self.batch.kind == Kind::Decode { "scan_decode" } else { "scan_prefill" };
        let launch = |(runs, count, _)| {
            let grid = [value_dim.div_ceil(WARPS * TILE), self.heads(), count];
            unit.launch(name, grid, WARPS * 32, &Params { runs, ..params })
        };
        Runs::launches(&self.batch).into_iter().map(launch).collect()
    }
}

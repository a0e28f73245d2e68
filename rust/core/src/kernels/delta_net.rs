//! The gated delta rule, which [`super::scan`] runs.

use super::scan::Factors;
use super::{Rows, dot};

/// With `q` and `k` scaled to unit length, a token replaces some of what its key recalls:
///
/// `S *= decay; S += k * sigmoid(strength) * (v - k S); out = q S / sqrt(key_dim)`
///
/// Head `h` takes key head `h % key_heads`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delta {
    /// One value for each head.
    pub strength: Rows,
    /// Added to the squared length of `q` and of `k`.
    pub epsilon: f32,
}

impl Delta {
    /// The lengths go into the factors, so `q` and `k` are used as they are.
    pub(super) fn factors(&self, q: &[f32], k: &[f32], strength: f32, decay: f32) -> Factors {
        let unit = |x| (dot(x, x) + self.epsilon).sqrt().recip();
        let key_scale = unit(k);
        let write = key_scale / (1.0 + (-strength).exp());
        let read = unit(q) / (q.len() as f32).sqrt();
        Factors { decay, write, erase: write * key_scale * decay, read }
    }
}

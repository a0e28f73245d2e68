//! Matrix products that share one input.

use super::{Input, Matrix, Target};

/// `target = matrix * input + bias` for each part. No target overlaps the input.
pub struct Linear {
    pub rows: usize,
    pub input: Input,
    pub parts: Vec<(Matrix, Target)>,
}

//! Keeps a recurrent kernel's inputs until it is known which of a step's tokens stay.

use orlop_cpu::Pool;

use super::{Context, Gpu, Kernel, Launch, Rows, Unit};

const MAX_INPUTS: usize = 4;
const THREADS: usize = 256;

/// Copies `rows` rows of each pair's first to its second.
pub struct Journal {
    pub rows: usize,
    pub pairs: Vec<(Rows, Rows)>,
}

impl Kernel for Journal {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        for (from, to) in &self.pairs {
            // SAFETY: the caller's promise; the journal overlaps nothing.
            (0..self.rows)
                .for_each(|row| unsafe { to.row_mut(row).copy_from_slice(from.row(row)) });
        }
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let mut params = [[Rows::default(); MAX_INPUTS]; 2];
        for (index, &pair) in self.pairs.iter().enumerate() {
            (params[0][index], params[1][index]) = pair;
        }
        let widest = self.pairs.iter().map(|(from, _)| from.width as usize).max().unwrap_or(0);
        let grid = [widest.div_ceil(THREADS), self.rows, self.pairs.len()];
        vec![Unit::new("journal.cu").launch("journal", grid, THREADS, &params)]
    }
}

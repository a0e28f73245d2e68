//! Recurrent state in a verify step.
//!
//! Such a step reads the state and leaves it as it was. What its kernels would have written comes
//! from a few small inputs, which go to a *journal*. Once it is known which tokens stay, *commits*
//! take those in. A token's inputs are a fortieth of the state, so this beats keeping snapshots.

use std::sync::Arc;

use super::Lowering;
use crate::base::ALIGNMENT;
use crate::kernels::journal::Journal;
use crate::kernels::{DeviceBatch, Kernel, Kind, Rows};

/// Makes the kernels that advance one state by the spans of a batch.
pub type Commit = Box<dyn Fn(&DeviceBatch) -> Vec<Arc<dyn Kernel>> + Send + Sync>;

impl Lowering<'_> {
    /// In a verify step, keeps `inputs` for `commit`. The rest of the step's working memory is
    /// free by then, except for the batch's positions and sequences.
    pub fn commit_later<const N: usize, K: Kernel + 'static>(
        &mut self,
        inputs: [Rows; N],
        commit: impl Fn([Rows; N], &DeviceBatch) -> Vec<K> + Send + Sync + 'static,
    ) {
        if self.batch.kind != Kind::Verify {
            return;
        }
        let rows = self.batch.rows;
        let kept = inputs.map(|input| {
            let kept = Rows::packed(self.top + self.journal_bytes as u64, input.width as usize);
            self.journal_bytes += (rows * input.width as usize * 4).next_multiple_of(ALIGNMENT);
            kept
        });
        self.push(Journal { rows, pairs: inputs.into_iter().zip(kept).collect() });
        let boxed = |kernel| Arc::new(kernel) as Arc<dyn Kernel>;
        self.commits
            .push(Box::new(move |batch| commit(kept, batch).into_iter().map(boxed).collect()));
    }
}

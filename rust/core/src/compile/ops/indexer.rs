use orlop_cpu::PAGE_TOKENS;

use crate::Result;
use crate::base::ensure;
use crate::compile::lowering::{Lowering, Reads};
use crate::kernels::history::History;
use crate::kernels::indexer::{self, MAX_QUERY_FLOATS};
use crate::model::ops::{Indexer, Rope};

impl Indexer {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let (shape, cache) = step.index_cache(self.cache)?;
        let (dim, block) = (shape.k_dim, shape.block);
        ensure!(
            block > 1 && PAGE_TOKENS.is_multiple_of(block),
            Unsupported,
            "sparse attention in blocks of {block} tokens is not supported"; "use another model"
        );
        ensure!(
            dim % 32 == 0 && self.q.view.width <= MAX_QUERY_FLOATS,
            Unsupported,
            "an indexer of {} values in heads of {dim} is not supported",
            self.q.view.width; "use another model"
        );
        let rope = Rope::lower(self.rope, step)?;
        ensure!(
            self.q.view.width.checked_rem(dim) == Some(0)
                && self.k.view.width == dim
                && self.picks.width > 1
                && rope.start + 2 * rope.pairs <= dim,
            File,
            "the indexer's tensors disagree with its head size"; "download the file again"
        );
        let (k, state) = (step.input(self.k)?, step.state(self.state, (block - 1) * dim)?);
        let kernel = indexer::Indexer {
            batch: step.batch.clone(),
            q: step.grouped_input(self.q, dim)?,
            keys: History::new(&step.batch, k.rows, state),
            key_norm: k.norm,
            rope,
            cache,
            block,
            picks: step.rows(self.picks)?,
        };
        step.commit_later([k.rows], move |[keys], batch| {
            let history = History::new(batch, keys, state);
            batch.spans.iter().flat_map(|&span| history.transfers(span)).collect()
        });
        step.push_reader(kernel, Reads::Pages { cache: self.cache, sparse: false });
        Ok(())
    }
}

//! How much of the pool sequences take together, given the beginnings that they share.

pub struct SharedPrefixes {
    /// `[a][b]`: the tokens at the start of two sequences that count only once.
    shared: Vec<Vec<u32>>,
}

impl SharedPrefixes {
    pub fn new(sequences: usize) -> Self {
        Self { shared: vec![vec![0; sequences]; sequences] }
    }

    /// From now on `target` shares just the first `tokens` of `source`, which may be itself.
    pub fn branch(&mut self, source: usize, target: usize, tokens: usize) {
        for other in (0..self.shared.len()).filter(|&other| other != target) {
            let most = if other == source { u32::MAX } else { self.shared[source][other] };
            let shared = most.min(tokens as u32);
            (self.shared[target][other], self.shared[other][target]) = (shared, shared);
        }
    }

    /// The most that `sequence` shares with one of `others`.
    pub fn shared(&self, sequence: usize, others: impl Iterator<Item = usize>) -> usize {
        others.map(|other| self.shared[sequence][other] as usize).max().unwrap_or(0)
    }

    /// The tokens that different `sequences` take. They form a tree, so each adds what it has
    /// beyond its closest relative among those before it.
    pub fn used(&self, sequences: &[usize], length: impl Fn(usize) -> usize) -> usize {
        let added = |(index, &sequence): (usize, &usize)| match length(sequence) {
            0 => 0,
            length => length - self.shared(sequence, sequences[..index].iter().copied()),
        };
        sequences.iter().enumerate().map(added).sum()
    }
}

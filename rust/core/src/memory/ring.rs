//! Borrowed memory that a step's items pass through, in the order of their use.

use std::ops::Range;

use crate::base::Addr;

pub struct Ring {
    memory: Range<Addr>,
    next: Addr,
    /// The items so far, with their memory.
    placed: Vec<(usize, Range<Addr>)>,
}

impl Ring {
    pub fn new(memory: Range<Addr>) -> Self {
        Self { next: memory.start, memory, placed: Vec::new() }
    }

    /// An address for `item`, and the last earlier item that has to be done with that memory.
    pub fn place(&mut self, item: usize, bytes: usize) -> (Addr, Option<usize>) {
        if self.next + bytes as u64 > self.memory.end {
            self.next = self.memory.start;
        }
        let memory = self.next..self.next + bytes as u64;
        assert!(memory.end <= self.memory.end, "an item is larger than its ring");
        let overlaps = |other: &Range<Addr>| other.start < memory.end && memory.start < other.end;
        let after = self.placed.iter().rfind(|(_, other)| overlaps(other)).map(|&(item, _)| item);
        self.next = memory.end;
        self.placed.push((item, memory.clone()));
        (memory.start, after)
    }
}

//! Copies a step's items to the device, as far ahead of their kernels as their rings allow.
//!
//! The copy lane takes the items in the order of their use. An item's copies are queued only after
//! the kernels that last read its memory, so neither lane ever waits for work not yet queued.

use crate::Result;
use crate::device::{Device, EVENTS, Event, Lane};
use crate::kernels::Addr;

/// The other event marks the kernels that are done with their items.
const MOST_AHEAD: usize = EVENTS - 1;
const RELEASED: Event = Event(MOST_AHEAD);

#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub device: Addr,
    pub host: Addr,
    pub bytes: usize,
}

/// Copies, joined where both ends continue.
#[derive(Default)]
pub struct Runs(pub Vec<Run>);

impl Runs {
    /// The driver refuses a copy that spans two pinned ranges, so the first of each is `apart`.
    pub fn push(&mut self, run: Run, apart: bool) {
        let continues = |last: &Run| {
            [last.device, last.host].map(|addr| addr + last.bytes as u64) == [run.device, run.host]
        };
        match self.0.last_mut() {
            Some(last) if !apart && continues(last) => last.bytes += run.bytes,
            _ => self.0.push(run),
        }
    }
}

/// What one operation reads.
pub struct Item {
    pub runs: Runs,
    /// The last earlier item in the same memory.
    pub after: Option<usize>,
}

#[derive(Default)]
pub struct Feed {
    pub items: Vec<Item>,
    /// Counts of items, each of which only grows.
    queued: usize,
    awaited: usize,
    released: usize,
    /// Those that the copy lane is known to wait for.
    fenced: usize,
}

impl Feed {
    pub fn bytes(&self) -> usize {
        self.items.iter().flat_map(|item| &item.runs.0).map(|run| run.bytes).sum()
    }

    /// Queues every item that has its memory.
    pub fn advance(&mut self, device: &mut dyn Device) -> Result<()> {
        while let Some(item) = self.items.get(self.queued)
            && item.after.is_none_or(|after| after < self.released)
            && self.queued < self.awaited + MOST_AHEAD
        {
            if item.after.is_some_and(|after| after >= self.fenced) {
                device.signal(Lane::Compute, RELEASED)?;
                device.wait(Lane::Copy, RELEASED)?;
                self.fenced = self.released;
            }
            for run in &item.runs.0 {
                device.upload(Lane::Copy, run.device, run.host, run.bytes)?;
            }
            device.signal(Lane::Copy, Event(self.queued % MOST_AHEAD))?;
            self.queued += 1;
        }
        Ok(())
    }

    /// Holds back the kernels that follow until the item has arrived.
    pub fn await_item(&mut self, item: usize, device: &mut dyn Device) -> Result<()> {
        assert!(item == self.awaited && item < self.queued, "items are used in order");
        self.awaited += 1;
        device.wait(Lane::Compute, Event(item % MOST_AHEAD))
    }

    /// Reuses the item's memory once the kernels so far are done.
    pub fn release(&mut self, item: usize, device: &mut dyn Device) -> Result<()> {
        self.released = item + 1;
        self.advance(device)
    }
}

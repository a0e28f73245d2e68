//! Copies a step's blocks to the device, as far ahead of their kernels as their rings allow.
//!
//! The copy stream takes the items in the order of their use. An item's copies are queued only after
//! the kernels that last read its memory, so neither stream ever waits for work not yet queued.

pub mod transit;

use std::collections::HashMap;

use self::transit::Transit;
use super::blocks::PlacedWeight;
use crate::Result;
use crate::base::{Addr, HostAddr};
use crate::device::{Device, EVENTS, Event, Stream};
use crate::kernels::attention::OldestPages;

/// The next event marks the kernels that are done with their items, and the rest are the transit's.
const MAX_AHEAD: usize = EVENTS - 1 - transit::SETS;
const RELEASED: Event = Event(MAX_AHEAD);

/// How one operation gets at its offloaded blocks in one step.
#[derive(Default)]
pub struct Access {
    /// The item of the prefetch queue that it has to wait for.
    pub item: Option<usize>,
    pub weights: Vec<PlacedWeight>,
    /// The weights are on the host, where the CPU computes the product.
    pub on_cpu: bool,
    /// For each row, the pages that the CPU attends to. Empty if it takes none.
    pub oldest: Vec<OldestPages>,
}

/// By the number of each operation in its stage.
pub type Accesses = HashMap<usize, Access>;

/// Copies between VRAM and the host, as (device, host, bytes). Those that continue are joined.
#[derive(Default)]
pub struct Copies(pub Vec<(Addr, HostAddr, usize)>);

impl Copies {
    pub fn one(device: Addr, host: HostAddr, bytes: usize) -> Self {
        Self(vec![(device, host, bytes)])
    }

    pub fn push(&mut self, device: Addr, host: HostAddr, bytes: usize) {
        match self.0.last_mut() {
            Some((to, from, len)) if (*to + *len as u64, from.skip(*len)) == (device, host) => {
                *len += bytes;
            }
            _ => self.0.push((device, host, bytes)),
        }
    }
}

/// What one operation reads.
struct Item {
    copies: Copies,
    /// The last earlier item in the same memory.
    after: Option<usize>,
}

#[derive(Default)]
pub struct PrefetchQueue {
    items: Vec<Item>,
    pub transit: Option<Transit>,
    /// Counts of items, each of which only grows.
    queued: usize,
    awaited: usize,
    released: usize,
    /// Those that the copy stream is known to wait for.
    fenced: usize,
}

impl PrefetchQueue {
    pub fn next_item(&self) -> usize {
        self.items.len()
    }

    /// Adds an item whose memory is free once the item `after` has been used.
    pub fn push(&mut self, copies: Copies, after: Option<usize>) -> Access {
        self.items.push(Item { copies, after });
        Access { item: Some(self.items.len() - 1), ..Access::default() }
    }

    pub fn bytes(&self) -> usize {
        let copies = self.items.iter().flat_map(|item| &item.copies.0);
        copies.map(|&(_, _, bytes)| bytes).chain(self.transit.as_ref().map(Transit::bytes)).sum()
    }

    /// Queues every item that has its memory.
    pub fn advance(&mut self, device: &mut dyn Device) -> Result<()> {
        while let Some(item) = self.items.get(self.queued)
            && item.after.is_none_or(|after| after < self.released)
            && self.queued < self.awaited + MAX_AHEAD
        {
            if item.after.is_some_and(|after| after >= self.fenced) {
                device.signal(Stream::Compute, RELEASED)?;
                device.wait(Stream::Copy, RELEASED)?;
                self.fenced = self.released;
            }
            for &(to, from, bytes) in &item.copies.0 {
                device.upload(Stream::Copy, to, from.host, bytes)?;
            }
            if let Some(transit) = &mut self.transit {
                transit.send(self.queued, device)?;
            }
            device.signal(Stream::Copy, Event(self.queued % MAX_AHEAD))?;
            self.queued += 1;
        }
        Ok(())
    }

    /// Holds back the kernels that follow until the item has arrived.
    pub fn await_item(&mut self, item: usize, device: &mut dyn Device) -> Result<()> {
        assert!(item == self.awaited && item < self.queued, "items are used in order");
        self.awaited += 1;
        device.wait(Stream::Compute, Event(item % MAX_AHEAD))
    }

    /// Reuses the item's memory once the kernels so far are done.
    pub fn release(&mut self, item: usize, device: &mut dyn Device) -> Result<()> {
        self.released = item + 1;
        self.advance(device)
    }
}

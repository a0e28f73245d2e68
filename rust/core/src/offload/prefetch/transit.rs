//! Experts that a streamed step reads from the file. They pass through a few slots of the host's
//! tier, so that a prompt leaves the rest of that tier as it was.
//!
//! They go in *groups*, which take turns in three sets of slots: while one group crosses the link,
//! the next is complete and the one after it is being read.

use std::sync::Arc;
use std::time::Instant;

use crate::Result;
use crate::base::{Addr, HostAddr};
use crate::device::{Device, EVENTS, Event, Stream};
use crate::offload::blocks::Blocks;
use crate::offload::drive::{Drive, Pending, Urgency};

pub const SETS: usize = 3;

/// Enough to keep a drive busy for as long as the link takes over a layer.
pub const MAX_GROUP_EXPERTS: usize = 96;

/// The last events mark the uploads out of each set.
fn uploaded(group: usize) -> Event {
    Event(EVENTS - 1 - group % SETS)
}

struct Group {
    item: usize,
    layer: usize,
    /// Each with its host slot, and its place on the device.
    experts: Vec<(usize, HostAddr, Addr)>,
    reads: Vec<Pending>,
}

pub struct Transit {
    drive: Arc<Drive>,
    blocks: Arc<Blocks>,
    /// For each size of block, its slots. Each set is a third of them.
    slots: Vec<(usize, Vec<HostAddr>)>,
    groups: Vec<Group>,
    /// Counts of groups.
    started: usize,
    sent: usize,
    pub waited_s: f64,
}

impl Transit {
    pub fn new(drive: Arc<Drive>, blocks: Arc<Blocks>, slots: Vec<(usize, Vec<HostAddr>)>) -> Self {
        Self { drive, blocks, slots, groups: Vec::new(), started: 0, sent: 0, waited_s: 0.0 }
    }

    /// Adds experts of a layer to an item, each with its place on the device.
    pub fn push(&mut self, item: usize, layer: usize, experts: &[(usize, Addr)]) {
        let bytes = self.blocks.experts[layer].block_bytes;
        let Some((_, slots)) = self.slots.iter().find(|(size, _)| *size == bytes) else { return };
        let each = slots.len() / SETS;
        for some in experts.chunks(each) {
            let set = &slots[self.groups.len() % SETS * each..];
            let experts =
                some.iter().zip(set).map(|(&(expert, to), &slot)| (expert, slot, to)).collect();
            self.groups.push(Group { item, layer, experts, reads: Vec::new() });
        }
    }

    pub fn bytes(&self) -> usize {
        let bytes =
            |group: &Group| group.experts.len() * self.blocks.experts[group.layer].block_bytes;
        self.groups.iter().map(bytes).sum()
    }

    /// Queues the copies of an item's groups. The host waits for their reads, so the device never does.
    pub fn send(&mut self, item: usize, device: &mut dyn Device) -> Result<()> {
        while self.groups.get(self.sent).is_some_and(|group| group.item == item) {
            device.flush()?;
            while self.started < self.groups.len().min(self.sent + SETS - 1) {
                if self.started >= SETS {
                    device.await_event(uploaded(self.started))?;
                }
                let group = &mut self.groups[self.started];
                let layer = &self.blocks.experts[group.layer];
                // SAFETY: the set's last upload has finished, and dropping this waits for the reads.
                let read = |&(expert, slot, _): &(_, HostAddr, _)| unsafe {
                    self.drive.read(layer, expert, slot.host, Urgency::Needed)
                };
                group.reads = group.experts.iter().map(read).collect();
                self.started += 1;
            }
            let group = &self.groups[self.sent];
            for (&(_, slot, to), read) in group.experts.iter().zip(&group.reads) {
                let (start, outcome) = (Instant::now(), read.wait());
                self.waited_s += start.elapsed().as_secs_f64();
                outcome?;
                device.upload(
                    Stream::Copy,
                    to,
                    slot.host,
                    self.blocks.experts[group.layer].block_bytes,
                )?;
            }
            device.signal(Stream::Copy, uploaded(self.sent))?;
            self.sent += 1;
        }
        Ok(())
    }
}

impl Drop for Transit {
    /// After a failed step, the slots must be quiet before the cache uses them again.
    fn drop(&mut self) {
        self.groups.iter().flat_map(|group| &group.reads).for_each(|read| drop(read.wait()));
    }
}

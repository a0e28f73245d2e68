//! Pinning host memory, within one limit for all stages.

use std::sync::{Arc, Mutex};

use crate::base::{Addr, HostAddr, lock};
use crate::device::Device;

/// The bytes that the limit still allows.
pub type PinBudget = Arc<Mutex<usize>>;

/// Pins for one stage.
pub struct Pinner {
    pub budget: PinBudget,
    pub pinned_bytes: usize,
}

impl Pinner {
    pub fn pin(&mut self, device: &mut dyn Device, host: Addr, bytes: usize) -> HostAddr {
        let (mut mapped, mut left) = (None, lock(&self.budget));
        if bytes <= *left {
            mapped = device.pin(host, bytes);
            // After a refusal the system is short of pinnable memory, so ask for no more.
            *left = mapped.map_or(0, |_| *left - bytes);
            self.pinned_bytes += mapped.map_or(0, |_| bytes);
        }
        HostAddr::new(host, mapped)
    }
}

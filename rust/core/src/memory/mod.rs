//! Who owns which bytes of a device's elastic pool. Plain logic: nothing here touches a device.

pub mod expert_cache;
pub mod pages;
pub mod prefixes;
pub mod ring;
pub mod saved;
pub mod slabs;
pub mod weight_cache;

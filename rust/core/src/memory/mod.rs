//! Who owns which bytes of a device's elastic pool. Plain logic: nothing here touches a device.

pub mod cache;
pub mod lineage;
pub mod pages;
pub mod perches;
pub mod ring;
pub mod slabs;
pub mod store;

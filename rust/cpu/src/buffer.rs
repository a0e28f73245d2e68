//! Scratch memory, and a way to hand it to tasks.

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Scratch that starts on a cache line and only ever grows.
#[derive(Default)]
pub(crate) struct Buffer(Vec<Line>);

impl Buffer {
    /// Room for `count` values of a plain-data type. Earlier contents are lost if it grows.
    #[inline]
    pub fn reserve<T>(&mut self, count: usize) -> *mut T {
        let lines = (count * size_of::<T>()).div_ceil(size_of::<Line>());
        if lines > self.0.len() {
            self.0 = vec![Line([0; 64]); lines + lines / 4];
        }
        self.0.as_mut_ptr().cast()
    }
}

/// A pointer that tasks share. They write to disjoint parts of what it points to.
pub(crate) struct Shared<T>(pub *mut T);

// SAFETY: every access through the pointer is unsafe, and answers for its own freedom from races.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    #[inline]
    pub fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}

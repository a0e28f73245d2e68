//! The change of basis that matrices with a Hadamard rotation expect of their input.

use bytemuck::{Pod, Zeroable};
use orlop_cpu::{Pool, hadamard};

use super::{Addr, Context, Gpu, Input, Kernel, Launch, Rows, Unit, slice};

/// Regroups the input's heads, multiplies it by `signs`, and transforms each run of `size` values.
/// `out` does not overlap the input.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Rotate {
    pub input: Input,
    pub out: Rows,
    /// A float for each column, or zero.
    pub signs: Addr,
    /// A power of two, from a warp's 32 up to what shared memory holds.
    pub size: u32,
    pub head_dim: u32,
    /// In the input so many groups of heads take turns. In the result each is together.
    pub groups: u32,
    pub rows: u32,
}

impl Kernel for Rotate {
    unsafe fn cpu(&self, _: Context, pool: &mut Pool) {
        let (head_dim, groups) = (self.head_dim as usize, self.groups as usize);
        // SAFETY: the caller's promise; each task has its own row.
        pool.for_each(self.rows as usize, |row| unsafe {
            let (mut x, out) = (self.input.rows.row(row).to_vec(), self.out.row_mut(row));
            self.input.norm.apply(&mut x);
            let heads =
                (0..groups).flat_map(|group| x.chunks(head_dim).skip(group).step_by(groups));
            out.chunks_mut(head_dim).zip(heads).for_each(|(to, head)| to.copy_from_slice(head));
            if self.signs != 0 {
                let signs = slice::<f32>(self.signs, x.len());
                out.iter_mut().zip(signs).for_each(|(x, sign)| *x *= sign);
            }
            out.chunks_mut(self.size as usize).for_each(hadamard);
        });
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let size = self.size as usize;
        let grid = [self.rows as usize, self.out.width as usize / size, 1];
        vec![
            Unit::new("rotate.cu")
                .launch("rotate", grid, size.min(256), self)
                .with_shared(4 * size),
        ]
    }
}

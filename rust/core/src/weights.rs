//! Reads weights out of a model's files.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use orlop_cpu::{Pool, dequantize};

use crate::error::ensure;
use crate::experts::lock;
use crate::kernels::{Addr, Rows, slice_mut};
use crate::ops::TableRows;
use crate::program::{Program, Source, Weight, WeightId};
use crate::sys::{MappedFile, Reading};
use crate::{Error, Result};

/// Some of the loaded bytes of one expert's share of a weight, and where in host memory they go.
pub struct Read {
    pub weight: WeightId,
    pub expert: usize,
    pub bytes: Range<usize>,
    pub to: Addr,
}

pub struct Weights {
    program: Arc<Program>,
    files: Vec<MappedFile>,
}

impl Weights {
    pub fn open(program: Arc<Program>) -> Result<Self> {
        let mut files = Vec::new();
        for path in &program.files {
            files.push(MappedFile::open(path).map_err(|error| unreadable(path, &error))?);
        }
        for weight in &program.weights {
            if let Source::File { file, offset, expert_stride } = weight.source {
                let last = expert_stride.saturating_mul(weight.experts as u64 - 1);
                let end = offset.saturating_add(last).saturating_add(weight.stored_bytes() as u64);
                ensure!(
                    end <= files[file].len() as u64,
                    File,
                    "{} ends before tensor {}; download it again",
                    program.files[file].display(),
                    weight.name
                );
            }
        }
        Ok(Self { program, files })
    }

    /// A weight's address in the file's mapping, and the stride of its experts.
    pub fn mapped(&self, id: WeightId) -> (Addr, u64) {
        match &self.program.weights[id].source {
            Source::File { file, offset, expert_stride } => {
                (self.files[*file].as_ptr() as Addr + offset, *expert_stride)
            }
            Source::Computed { floats } => (floats.as_ptr() as Addr, 0),
        }
    }

    /// Reads with system calls, not through the mapping, which would count against the process.
    ///
    /// # Safety
    /// The destinations must be distinct host memory that nothing else touches meanwhile.
    pub unsafe fn read(&self, reads: &[Read], threads: &mut Pool, drop_cached: bool) -> Result<()> {
        let outcome = Mutex::new(Ok(()));
        threads.for_each(reads.len(), |index| {
            let read = &reads[index];
            // SAFETY: the caller's promise.
            let out = unsafe { slice_mut(read.to, read.bytes.len()) };
            if let Err(error) = self.read_one(read, out, drop_cached) {
                *lock(&outcome) = Err(error);
            }
        });
        std::mem::replace(&mut lock(&outcome), Ok(()))
    }

    fn read_one(&self, read: &Read, out: &mut [u8], drop_cached: bool) -> Result<()> {
        let weight = &self.program.weights[read.weight];
        let (index, offset) = match &weight.source {
            Source::File { file, offset, expert_stride } => {
                (*file, offset + read.expert as u64 * expert_stride)
            }
            Source::Computed { floats } => {
                let floats = &floats[read.expert * weight.parameters()..];
                out.copy_from_slice(&bytemuck::cast_slice(floats)[read.bytes.clone()]);
                return Ok(());
            }
        };
        let file = &self.files[index];
        let fill = |offset, out: &mut [u8]| {
            file.read_at(offset, out)
                .map_err(|error| unreadable(&self.program.files[index], &error))
        };
        if weight.as_floats {
            let (mut stored, mut floats) =
                (vec![0; weight.stored_bytes()], vec![0.0; weight.parameters()]);
            fill(offset, &mut stored)?;
            dequantize(weight.quant, &stored, &mut floats);
            out.copy_from_slice(&bytemuck::cast_slice(&floats)[read.bytes.clone()]);
        } else {
            fill(offset + read.bytes.start as u64, out)?;
            if drop_cached {
                file.drop_cached(offset + read.bytes.start as u64, out.len());
            }
        }
        Ok(())
    }

    /// Tells the system how some rows of a table will be read.
    fn advise(&self, table: WeightId, rows: Range<usize>, reading: Reading) {
        let weight = &self.program.weights[table];
        if let Source::File { file, offset, .. } = weight.source {
            let bytes = weight.quant.row_bytes(weight.columns);
            let start = offset as usize + rows.start * bytes;
            self.files[file].advise(start..start + rows.len() * bytes, reading);
        }
    }

    /// Turns off read-ahead in a table, which would fetch megabytes for a row of a hundred bytes.
    pub fn expect_lookups(&self, table: WeightId) {
        self.advise(table, 0..self.program.weights[table].rows, Reading::Scattered);
    }

    /// Columns from `first` on of a row of a table that stays in the file.
    fn table_row(&self, table: WeightId, row: usize, first: usize, out: &mut [f32]) {
        let Weight { quant, columns, ref source, .. } = self.program.weights[table];
        let stored = match source {
            Source::File { file, offset, .. } => {
                &self.files[*file][*offset as usize + row * quant.row_bytes(columns)..]
            }
            Source::Computed { floats } => {
                return out.copy_from_slice(&floats[row * columns + first..][..out.len()]);
            }
        };
        let block = quant.block_len();
        let (start, end) = (first - first % block, (first + out.len()).next_multiple_of(block));
        let stored = &stored[quant.row_bytes(start)..quant.row_bytes(end)];
        if end - start == out.len() {
            dequantize(quant, stored, out);
        } else {
            let mut blocks = vec![0.0; end - start];
            dequantize(quant, stored, &mut blocks);
            out.copy_from_slice(&blocks[first - start..][..out.len()]);
        }
    }

    /// Each of `histories` is a sequence's tokens, up to the one whose row of `out` it fills.
    ///
    /// # Safety
    /// `out` must have those rows in host memory, and nothing else may touch them meanwhile.
    pub unsafe fn look_up(
        &self,
        rows: &TableRows,
        histories: &[&[u32]],
        out: Rows,
        threads: &mut Pool,
    ) {
        let picks =
            |row: usize| (0..rows.rows_per_token()).map(move |i| rows.pick(histories[row], i));
        // Hashed rows are seldom in memory. Asked for together, they wait for the disk only once.
        if rows.ngrams.is_some() {
            threads.for_each(histories.len(), |row| {
                picks(row).for_each(|pick| self.advise(rows.table, pick..pick + 1, Reading::Soon));
            });
        }
        threads.for_each(histories.len(), |row| {
            // SAFETY: the caller's promise; each task has its own row.
            let values = unsafe { out.row_mut(row) };
            for (pick, part) in picks(row).zip(values.chunks_mut(rows.columns)) {
                self.table_row(rows.table, pick, rows.first_column, part);
            }
            values.iter_mut().for_each(|x| *x *= rows.scale);
        });
    }

    /// # Safety
    /// `residual` must have a row of host memory per token, that nothing else touches meanwhile.
    pub unsafe fn embed(&self, tokens: &[u32], residual: Rows, threads: &mut Pool) {
        let (table, scale) = (self.program.embedding.table, self.program.embedding.scale);
        threads.for_each(tokens.len(), |row| {
            // SAFETY: the caller's promise; each task has its own row.
            let row_values = unsafe { residual.row_mut(row) };
            for copy in row_values.chunks_mut(self.program.weights[table].columns) {
                self.table_row(table, tokens[row] as usize, 0, copy);
                copy.iter_mut().for_each(|x| *x *= scale);
            }
        });
    }
}

fn unreadable(path: &std::path::Path, error: &std::io::Error) -> Error {
    Error::File(format!("cannot read {}: {error}; check the file and its disk", path.display()))
}

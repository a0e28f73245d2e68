//! The grids of the IQ types, which the caller supplies once for the process.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use super::grids::Iq3Xxs;
use super::{Format, Quant};

/// Words before and after a grid, since an entry may be read with a neighbour.
const MARGIN: usize = 1;

/// Kept as words, so that entries are aligned.
static TABLES: [OnceLock<Box<[u64]>>; Quant::ALL.len()] =
    [const { OnceLock::new() }; Quant::ALL.len()];

impl Quant {
    /// The length of the type's grid, and the values that its kernels are sound for.
    pub(crate) fn table_shape(self) -> Option<(usize, RangeInclusive<i8>)> {
        match self {
            Quant::IQ2_XXS => Some((256 * 8, 1..=43)),
            Quant::IQ2_XS => Some((512 * 8, 1..=43)),
            Quant::IQ2_S => Some((1024 * 8, 1..=43)),
            Quant::IQ3_XXS => Some((256 * 4, 1..=62)),
            Quant::IQ3_S => Some((512 * 4, 1..=15)),
            Quant::IQ1_S | Quant::IQ1_M => Some((2048 * 8, -1..=1)),
            _ => None,
        }
    }

    /// For the types that need [`set_table`] before any arithmetic, the values that it takes.
    pub fn table_len(self) -> Option<usize> {
        self.table_shape().map(|shape| shape.0)
    }
}

/// A grid in the form that its format reads, which `grids.rs` explains.
fn as_kept(quant: Quant, values: &[i8]) -> Vec<u8> {
    match quant {
        Quant::IQ1_S | Quant::IQ1_M => values.iter().map(|value| 8 * (value + 1) as u8).collect(),
        Quant::IQ3_XXS => {
            let code = |signs: usize, (index, &value): (usize, &i8)| {
                let negative = signs >> (index % 4) & 1 == 1;
                Iq3Xxs::ZERO.wrapping_add_signed(if negative { -value } else { value })
            };
            let with_signs = |signs| values.iter().enumerate().map(move |each| code(signs, each));
            (0..16).flat_map(with_signs).collect()
        }
        _ => values.iter().map(|value| value.cast_unsigned()).collect(),
    }
}

/// Sets the grid of the type called `name`: the `grid` of its class in the gguf Python package,
/// flattened. Setting the same values again does nothing.
pub fn set_table(name: &str, values: &[i8]) -> Result<(), String> {
    let (quant, (len, range)) = Quant::from_name(name)
        .and_then(|quant| Some((quant, quant.table_shape()?)))
        .ok_or_else(|| format!("{name} is not a type with a lookup grid"))?;
    if values.len() != len || !values.iter().all(|value| range.contains(value)) {
        return Err(format!("the grid of {name} must have {len} values in {range:?}"));
    }
    let bytes = as_kept(quant, values);
    let entries = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
    let words: Box<[u64]> = [0; MARGIN].into_iter().chain(entries).chain([0; MARGIN]).collect();
    if *TABLES[quant as usize].get_or_init(|| words.clone()) != words {
        return Err(format!("the grid of {name} is already set to other values"));
    }
    Ok(())
}

/// The type's grid, or null if it has none. Panics if it has one that is not set.
pub(crate) fn table(quant: Quant) -> *const u8 {
    match TABLES[quant as usize].get() {
        Some(values) => values.as_ptr().wrapping_add(MARGIN).cast(),
        None if quant.table_len().is_some() => {
            panic!("call set_table before using {}", quant.name())
        }
        None => std::ptr::null(),
    }
}

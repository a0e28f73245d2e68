//! The Walsh-Hadamard transform.

/// Multiplies by Sylvester's matrix, scaled to keep lengths, which makes it its own inverse.
///
/// # Panics
/// Unless the number of values is a power of two, from 8.
pub fn hadamard(values: &mut [f32]) {
    let len = values.len();
    assert!(len.is_power_of_two() && len >= 8, "cannot transform {len} values");
    // Stages with a constant step, and those with a long one, both vectorise.
    let scale = (len as f32).sqrt().recip();
    for eight in values.as_chunks_mut::<8>().0 {
        for step in [1, 2, 4] {
            let own = |i: usize| if i & step == 0 { eight[i] } else { -eight[i] };
            *eight = std::array::from_fn(|i| eight[i ^ step] + own(i));
        }
        *eight = eight.map(|value| value * scale);
    }
    for step in (3..len.ilog2()).map(|stage| 1 << stage) {
        for both in values.chunks_exact_mut(2 * step) {
            let (lows, highs) = both.split_at_mut(step);
            for (low, high) in lows.iter_mut().zip(highs) {
                (*low, *high) = (*low + *high, *low - *high);
            }
        }
    }
}

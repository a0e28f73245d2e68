//! The stages that narrow or reshape a list of candidates. None leaves the list empty.

use super::{Candidate, Pieces, likelier};

/// Infill compares every pair of candidates, so it looks at no more than this.
const MAX_INFILL_CANDIDATES: usize = 256;
/// Below this probability, infill takes a token for a guess.
const MIN_INFILL_PROBABILITY: f64 = 0.2;

/// The softmax of a list of candidates.
pub struct Softmax {
    top: f32,
    total: f64,
}

impl Softmax {
    pub fn of(candidates: &[Candidate]) -> Self {
        let top = top(candidates);
        Self { top, total: candidates.iter().map(|c| f64::from((c.0 - top).exp())).sum() }
    }

    pub fn probability(&self, candidate: &Candidate) -> f64 {
        f64::from((candidate.0 - self.top).exp()) / self.total
    }

    pub fn logprob(&self, candidate: &Candidate) -> f64 {
        f64::from(candidate.0) - f64::from(self.top) - self.total.ln()
    }

    fn entropy(&self, candidates: &[Candidate]) -> f64 {
        -candidates.iter().map(|c| self.probability(c) * self.logprob(c)).sum::<f64>()
    }

    /// The count of the first candidates whose probabilities together are `enough`.
    fn prefix(&self, candidates: &[Candidate], enough: impl Fn(f64) -> bool) -> usize {
        let mut sum = 0.0;
        let reached = |candidate| {
            sum += self.probability(candidate);
            enough(sum)
        };
        candidates.iter().position(reached).map_or(candidates.len(), |index| index + 1)
    }
}

fn top(candidates: &[Candidate]) -> f32 {
    candidates.iter().fold(f32::NEG_INFINITY, |top, candidate| top.max(candidate.0))
}

pub fn top_k(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count - 1, likelier);
        candidates.truncate(count);
    }
}

/// Keeps those at least `ratio` times as likely as the best.
pub fn min_p(candidates: &mut Vec<Candidate>, ratio: f32, min_keep: usize) {
    let floor = top(candidates) + ratio.min(1.0).ln();
    if min_keep > 1 && candidates.iter().filter(|c| c.0 >= floor).count() < min_keep {
        top_k(candidates, min_keep);
    } else {
        candidates.retain(|candidate| candidate.0 >= floor);
    }
}

/// `next_min_p` is the ratio of a min-p that follows at once, or 0.
pub fn top_p(candidates: &mut Vec<Candidate>, mass: f32, next_min_p: f32, min_keep: usize) {
    let softmax = Softmax::of(candidates);
    // All that lie under an even share of the mass that is cut off are sure to be cut, so a whole
    // vocabulary seldom has to be sorted.
    let share = (1.0 - f64::from(mass)) * softmax.total / candidates.len() as f64;
    min_p(candidates, next_min_p.max(share as f32), min_keep);
    candidates.sort_unstable_by(likelier);
    candidates.truncate(softmax.prefix(candidates, |sum| sum >= f64::from(mass)).max(min_keep));
}

/// Keeps the tokens whose surprise is nearest to the expected surprise.
pub fn typical_p(candidates: &mut Vec<Candidate>, mass: f32, min_keep: usize) {
    let softmax = Softmax::of(candidates);
    let typical_logit = f64::from(softmax.top) + softmax.total.ln() - softmax.entropy(candidates);
    let distance = |candidate: &Candidate| (f64::from(candidate.0) - typical_logit).abs();
    candidates.sort_unstable_by(|a, b| distance(a).total_cmp(&distance(b)).then(a.1.cmp(&b.1)));
    candidates.truncate(softmax.prefix(candidates, |sum| sum > f64::from(mass)).max(min_keep));
}

/// Keeps the logits within `deviations` standard deviations of the best.
pub fn top_n_sigma(candidates: &mut Vec<Candidate>, deviations: f32) {
    let count = candidates.len() as f64;
    let logits = || candidates.iter().map(|candidate| f64::from(candidate.0));
    let mean = logits().sum::<f64>() / count;
    let variance = logits().map(|logit| (logit - mean).powi(2)).sum::<f64>() / count;
    let floor = f64::from(top(candidates)) - f64::from(deviations) * variance.sqrt();
    candidates.retain(|candidate| f64::from(candidate.0) >= floor);
}

/// Of the tokens whose probability reaches `threshold`, keeps only the least likely.
pub fn exclude_top_choices(candidates: &mut Vec<Candidate>, threshold: f32, min_keep: usize) {
    let softmax = Softmax::of(candidates);
    let reaches = |candidate: &&Candidate| softmax.probability(candidate) >= f64::from(threshold);
    let Some(&last) = candidates.iter().filter(reaches).max_by(|a, b| likelier(a, b)) else {
        return;
    };
    let stays = |candidate: &Candidate| likelier(candidate, &last).is_ge();
    if candidates.iter().filter(|candidate| stays(candidate)).count() >= min_keep {
        candidates.retain(stays);
    }
}

/// With a `range`, the temperature rises with the entropy, from that far under to that far over.
pub fn temperature(candidates: &mut Vec<Candidate>, middle: f32, range: f32, exponent: f32) {
    let mut temperature = middle;
    if range > 0.0 && candidates.len() > 1 {
        let most = (candidates.len() as f64).ln();
        let evenness = (Softmax::of(candidates).entropy(candidates) / most).clamp(0.0, 1.0) as f32;
        let lowest = (middle - range).max(0.0);
        temperature = lowest + (middle + range - lowest) * evenness.powf(exponent);
    }
    if temperature > 0.0 && (top(candidates) / temperature).is_finite() {
        candidates.iter_mut().for_each(|c| c.0 = (c.0 / temperature).max(f32::MIN));
    } else {
        top_k(candidates, 1);
    }
}

/// For code completion: ends the reply, with `end` if need be, unless the model is fairly sure.
pub fn infill(candidates: &mut Vec<Candidate>, pieces: &Pieces, end: Option<u32>) {
    let softmax = Softmax::of(candidates);
    let ends = |candidate: &Candidate| pieces.end_ids.contains(&candidate.1);
    let ending: f64 = candidates.iter().filter(|c| ends(c)).map(|c| softmax.probability(c)).sum();
    if 3.0 * ending * candidates.len() as f64 > 1.0 - ending {
        return candidates.retain(ends);
    }

    // Where one token's text starts another's, the likelier stands for both.
    top_k(candidates, MAX_INFILL_CANDIDATES);
    candidates.sort_unstable_by(likelier);
    let mut weights: Vec<f64> = candidates.iter().map(|c| softmax.probability(c)).collect();
    let text = |c: &Candidate| if ends(c) { &[][..] } else { pieces.text(c.1) };
    for (short, start) in candidates.iter().map(text).enumerate() {
        for (long, whole) in candidates.iter().map(text).enumerate() {
            let both_stand = short != long && weights[short] > 0.0 && weights[long] > 0.0;
            if both_stand && !start.is_empty() && whole.starts_with(start) {
                let (kept, merged) =
                    if weights[long] > weights[short] { (long, short) } else { (short, long) };
                weights[kept] += std::mem::take(&mut weights[merged]);
            }
        }
    }

    let mut sure: Vec<_> = candidates.iter().copied().zip(weights).collect();
    sure.retain(|(candidate, weight)| ends(candidate) || *weight >= MIN_INFILL_PROBABILITY);
    let texts = sure.iter().filter(|(candidate, _)| !ends(candidate)).count();
    let floor = sure.iter().map(|(_, weight)| weight).sum::<f64>() / (texts + 1) as f64;
    sure.retain(|(candidate, weight)| ends(candidate) || *weight >= floor);
    if texts > 0 && !sure.is_empty() {
        *candidates = sure.into_iter().map(|(candidate, _)| candidate).collect();
    } else if let Some(end) = end {
        *candidates = vec![(0.0, end)];
    }
}

//! Draws a token from logits: bias and mask first, then a chain of stages as in llama.cpp.

mod filters;
mod repetition;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use filters::Softmax;
use repetition::{Dry, Penalties};
pub use settings::Sampling;
use settings::Stage;

use crate::Result;
use crate::base::ensure;

/// What DRY and infill need to know of a vocabulary.
#[derive(Default)]
pub struct Pieces {
    /// The bytes that each token spells.
    pub texts: Vec<Vec<u8>>,
    /// The tokens that end a reply, the usual one first.
    pub end_ids: Vec<u32>,
}

impl Pieces {
    fn text(&self, token: u32) -> &[u8] {
        self.texts.get(token as usize).map_or(&[], Vec::as_slice)
    }
}

type Candidate = (f32, u32);
type Bias = BTreeMap<u32, f32>;

/// So few biased tokens are looked up as they are met, which is faster than copying the logits.
const FEW_BIASES: usize = 16;

fn likelier(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

#[derive(Clone, Default)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// Among the candidates that a token was drawn from, which are sorted.
    fn after_sampling(candidates: &[Candidate], chosen: &Candidate, count: usize) -> Self {
        let softmax = Softmax::of(candidates);
        let top = candidates.iter().take(count).map(|c| (c.1, softmax.logprob(c) as f32)).collect();
        Self { chosen: softmax.logprob(chosen) as f32, top }
    }

    /// In the model's own distribution, before anything that sampling does to it.
    fn new(logits: &[f32], chosen: u32, count: usize) -> Result<Self> {
        let mut best = likeliest(logits, count.clamp(1, logits.len()), Vec::new(), |_| true)?;
        best.sort_unstable_by(likelier);
        let most = best.first().map_or(0.0, |candidate| candidate.0);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - most).exp())).sum();
        let logprob = |logit: f32| logit - most - total.ln() as f32;
        let top = best.iter().take(count).map(|&(logit, token)| (token, logprob(logit))).collect();
        Ok(Self { chosen: logprob(logits[chosen as usize]), top })
    }
}

/// The `count` likeliest of `others` and the tokens that are `wanted`, in no order.
fn likeliest(
    logits: &[f32],
    count: usize,
    others: Vec<Candidate>,
    wanted: impl Fn(u32) -> bool,
) -> Result<Vec<Candidate>> {
    let (mut best, mut floor, mut broken) = (Vec::new(), f32::NEG_INFINITY, false);
    let keep = |best: &mut Vec<Candidate>| {
        let last = best.select_nth_unstable_by(count - 1, likelier).1.0;
        best.truncate(count);
        last
    };
    // Once the floor has risen nearly every block lies below it, and that test vectorises.
    for (block, values) in logits.chunks(64).enumerate() {
        if values.iter().fold(true, |below, &logit| below & (logit <= floor)) {
            continue;
        }
        for (&logit, token) in values.iter().zip(block as u32 * 64..) {
            broken |= logit.is_nan() || logit == f32::INFINITY;
            if logit > floor && wanted(token) {
                best.push((logit, token));
            }
        }
        if best.len() >= 2 * count {
            floor = keep(&mut best);
        }
    }
    // Only now, so that no later token raises the floor over an earlier one that it ties with.
    best.extend(others);
    ensure!(
        !broken && !best.is_empty(),
        Device,
        "the model's logits are not numbers"; "the file may be damaged"
    );
    if best.len() > count {
        keep(&mut best);
    }
    Ok(best)
}

pub struct Sampler {
    options: Sampling,
    /// The stages at the head of the chain that change only a few logits.
    early: Vec<Stage>,
    later: Vec<Stage>,
    pieces: Arc<Pieces>,
    random: fastrand::Rng,
    penalties: Option<Penalties>,
    dry: Option<Dry>,
    /// Added to the logits of these tokens.
    pub bias: Bias,
    /// A bit for each token that may be drawn. Tokens past its end may not.
    pub mask: Option<Vec<u32>>,
    /// How many of the likeliest tokens to report with each draw.
    pub reported: Option<usize>,
    /// Whether to report the distribution that is drawn from, and not the model's own.
    pub reports_after_sampling: bool,
    /// Of the latest draw.
    pub logprobs: Logprobs,
}

impl Sampler {
    pub fn new(options: Sampling, pieces: Arc<Pieces>) -> Self {
        let mut early = options.chain();
        let penalties = early.contains(&Stage::Penalties).then(Penalties::default);
        let dry = early.contains(&Stage::Dry).then(Dry::default);
        let count = early.iter().take_while(|s| matches!(s, Stage::Penalties | Stage::Dry)).count();
        Self {
            later: early.split_off(count),
            early,
            pieces,
            random: fastrand::Rng::with_seed(options.seed),
            options,
            penalties,
            dry,
            bias: Bias::new(),
            mask: None,
            reported: None,
            reports_after_sampling: false,
            logprobs: Logprobs::default(),
        }
    }

    pub fn accept(&mut self, token: u32) {
        if let Some(penalties) = &mut self.penalties {
            penalties.accept(token, &self.options);
        }
        if let Some(dry) = &mut self.dry {
            dry.accept(token, self.pieces.text(token), &self.options);
        }
    }

    fn penalise(&self, candidate: Candidate, stage: Stage) -> Candidate {
        let logit = match (stage, &self.penalties, &self.dry) {
            (Stage::Penalties, Some(penalties), _) => penalties.apply(candidate, &self.options),
            (Stage::Dry, _, Some(dry)) => dry.apply(candidate, &self.options),
            _ => candidate.0,
        };
        (logit.clamp(f32::MIN, f32::MAX), candidate.1)
    }

    /// The `count` likeliest after `bias` and the early stages, in no order.
    fn candidates(&self, logits: &[f32], bias: &Bias, count: usize) -> Result<Vec<Candidate>> {
        let counted = self.penalties.iter().flat_map(|penalties| penalties.counts.keys());
        let repeated = self.dry.iter().flat_map(|dry| dry.repeats.keys());
        let changed: BTreeSet<u32> = bias.keys().chain(counted).chain(repeated).copied().collect();
        let best = changed
            .iter()
            .filter_map(|&t| Some((logits.get(t as usize)? + bias.get(&t).unwrap_or(&0.0), t)))
            .filter(|candidate| candidate.0 != f32::NEG_INFINITY)
            .map(|candidate| self.early.iter().fold(candidate, |c, &s| self.penalise(c, s)));
        likeliest(logits, count, best.collect(), |token| !changed.contains(&token))
    }

    /// A ban gives way where the mask would leave nothing else.
    fn adjusted(&self, logits: &[f32]) -> Result<Vec<f32>> {
        let mut adjusted = logits.to_vec();
        if let Some(mask) = &self.mask {
            let words = mask.iter().chain(std::iter::repeat(&0));
            for (values, &word) in adjusted.chunks_mut(32).zip(words) {
                for (bit, value) in values.iter_mut().enumerate() {
                    *value = if word >> bit & 1 == 1 { *value } else { f32::NEG_INFINITY };
                }
            }
        }
        let known = self.bias.iter().filter(|&(&token, _)| (token as usize) < logits.len());
        let before: Vec<_> =
            known.map(|(&t, &bias)| (t as usize, adjusted[t as usize], bias)).collect();
        before.iter().for_each(|&(token, logit, bias)| adjusted[token] = logit + bias);
        let is_empty = |logits: &[f32]| logits.iter().all(|&logit| logit == f32::NEG_INFINITY);
        if self.mask.is_some() && is_empty(&adjusted) {
            before.iter().for_each(|&(token, logit, _)| adjusted[token] = logit);
        }
        ensure!(
            !is_empty(&adjusted),
            Usage,
            "every token is banned"; "loosen the bias or the grammar"
        );
        Ok(adjusted)
    }

    /// Draws a token, and accepts it.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        if let Some(dry) = &mut self.dry {
            dry.find_repeats(&self.options);
        }
        let count = self.options.needed(&self.later).unwrap_or(usize::MAX).min(logits.len());
        let mut candidates =
            if self.mask.is_none() && self.bias.len() < FEW_BIASES.min(logits.len()) {
                self.candidates(logits, &self.bias, count)?
            } else {
                self.candidates(&self.adjusted(logits)?, &Bias::new(), count)?
            };
        for at in 0..self.later.len() {
            self.filter(&mut candidates, at);
        }
        candidates.sort_unstable_by(likelier);
        let chosen = self.draw(&candidates);
        match self.reported {
            Some(count) if self.reports_after_sampling => {
                self.logprobs = Logprobs::after_sampling(&candidates, &chosen, count);
            }
            Some(count) => self.logprobs = Logprobs::new(logits, chosen.1, count)?,
            None => {}
        }
        self.accept(chosen.1);
        Ok(chosen.1)
    }

    /// Applies one of the later stages.
    fn filter(&mut self, candidates: &mut Vec<Candidate>, at: usize) {
        let options = &self.options;
        let min_keep = options.min_keep;
        match self.later[at] {
            stage @ (Stage::Penalties | Stage::Dry) => {
                candidates.iter_mut().for_each(|c| *c = self.penalise(*c, stage));
            }
            Stage::TopNSigma => filters::top_n_sigma(candidates, options.top_n_sigma),
            Stage::TopK => filters::top_k(candidates, options.top_k),
            Stage::TypP => filters::typical_p(candidates, options.typical_p, min_keep),
            Stage::TopP => {
                let min_p_follows = self.later.get(at + 1) == Some(&Stage::MinP);
                let next_min_p = if min_p_follows { options.min_p } else { 0.0 };
                filters::top_p(candidates, options.top_p, next_min_p, min_keep);
            }
            Stage::MinP => filters::min_p(candidates, options.min_p, min_keep),
            Stage::Xtc => {
                if self.random.f32() < options.xtc_probability {
                    filters::exclude_top_choices(candidates, options.xtc_threshold, min_keep);
                }
            }
            Stage::Temperature => {
                let (range, exponent) = (options.dynatemp_range, options.dynatemp_exponent);
                filters::temperature(candidates, options.temperature, range, exponent);
            }
            Stage::Infill => {
                let end = self.pieces.end_ids.iter().copied().find(|&token| self.allows(token));
                filters::infill(candidates, &self.pieces, end);
            }
        }
    }

    fn allows(&self, token: u32) -> bool {
        let is_set = |word: &u32| word >> (token % 32) & 1 == 1;
        self.mask.as_ref().is_none_or(|mask| mask.get(token as usize / 32).is_some_and(is_set))
            && self.bias.get(&token) != Some(&f32::NEG_INFINITY)
    }

    fn draw(&mut self, candidates: &[Candidate]) -> Candidate {
        let (softmax, mut point) = (Softmax::of(candidates), self.random.f64());
        let reached = |candidate: &&Candidate| {
            point -= softmax.probability(candidate);
            point < 0.0
        };
        *candidates.iter().find(reached).unwrap_or(&candidates[0])
    }
}

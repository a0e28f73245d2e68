//! Draws a token from logits: bias and mask, penalties, top-k, top-p, min-p, then temperature.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::Result;
use crate::base::ensure;

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    /// How many of the latest tokens are penalised.
    pub repeat_last_n: usize,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
}

type Candidate = (f32, u32);
type Bias = BTreeMap<u32, f32>;

/// So few biased tokens are looked up as they are met, which is faster than copying the logits.
const FEW_BIASES: usize = 16;

fn likelier(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// Of the model's own distribution, before anything that sampling does to it.
#[derive(Clone, Default)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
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
    random: fastrand::Rng,
    history: VecDeque<u32>,
    counts: HashMap<u32, u32>,
    /// Added to the logits of these tokens.
    pub bias: Bias,
    /// A bit for each token that may be drawn. Tokens past its end may not.
    pub mask: Option<Vec<u32>>,
    /// How many of the likeliest tokens to report with each draw.
    pub reported: Option<usize>,
    /// Of the latest draw.
    pub logprobs: Logprobs,
}

impl Sampler {
    pub fn new(options: Sampling, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            options,
            random,
            history: VecDeque::new(),
            counts: HashMap::new(),
            bias: Bias::new(),
            mask: None,
            reported: None,
            logprobs: Logprobs::default(),
        }
    }

    pub fn accept(&mut self, token: u32) {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.options;
        if repeat_penalty == 1.0 && presence_penalty == 0.0 && frequency_penalty == 0.0 {
            return;
        }
        self.history.push_back(token);
        *self.counts.entry(token).or_default() += 1;
        if self.history.len() > self.options.repeat_last_n
            && let Some(oldest) = self.history.pop_front()
            && let Some(count) = self.counts.remove(&oldest).filter(|&count| count > 1)
        {
            self.counts.insert(oldest, count - 1);
        }
    }

    fn penalise(&self, (logit, token): Candidate) -> Candidate {
        let Some(&count) = self.counts.get(&token) else { return (logit, token) };
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.options;
        let logit = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
        (logit - presence_penalty - frequency_penalty * count as f32, token)
    }

    /// The `count` likeliest after `bias` and penalties, in no order.
    fn candidates(&self, logits: &[f32], bias: &Bias, count: usize) -> Result<Vec<Candidate>> {
        let unbiased = self.counts.keys().filter(|token| !bias.contains_key(token));
        let changed = bias.iter().chain(unbiased.map(|token| (token, &0.0)));
        let best = changed
            .filter_map(|(&token, bias)| Some((logits.get(token as usize)? + bias, token)))
            .filter(|candidate| candidate.0 != f32::NEG_INFINITY)
            .map(|candidate| self.penalise(candidate));
        likeliest(logits, count, best.collect(), |token| {
            !bias.contains_key(&token)
                && (self.counts.is_empty() || !self.counts.contains_key(&token))
        })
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
        let count = self.candidate_count(logits.len());
        let candidates = if self.mask.is_none() && self.bias.len() < FEW_BIASES.min(logits.len()) {
            self.candidates(logits, &self.bias, count)?
        } else {
            self.candidates(&self.adjusted(logits)?, &Bias::new(), count)?
        };
        let token = self.draw(candidates);
        if let Some(count) = self.reported {
            self.logprobs = Logprobs::new(logits, token, count)?;
        }
        self.accept(token);
        Ok(token)
    }

    fn candidate_count(&self, vocabulary: usize) -> usize {
        match self.options.top_k {
            _ if self.options.temperature <= 0.0 => 1,
            0 => vocabulary,
            top_k => top_k.min(vocabulary),
        }
    }

    fn draw(&mut self, mut candidates: Vec<Candidate>) -> u32 {
        let Sampling { temperature, top_p, min_p, .. } = self.options;
        let top = candidates.iter().fold(f32::NEG_INFINITY, |top, candidate| top.max(candidate.0));
        let mass = |candidate: &Candidate| f64::from((candidate.0 - top).exp());
        let total: f64 = candidates.iter().map(mass).sum();

        // All that lie under an even share of the mass that top-p cuts off are sure to be cut, so a
        // whole vocabulary seldom has to be sorted.
        let least = ((1.0 - f64::from(top_p)) * total / candidates.len() as f64).max(min_p.into());
        candidates.retain(|candidate| candidate.0 == top || mass(candidate) >= least);
        candidates.sort_unstable_by(likelier);
        if top_p < 1.0 {
            let mut sum = 0.0;
            let enough = |candidate| {
                sum += mass(candidate);
                sum >= f64::from(top_p) * total
            };
            let kept = candidates.iter().position(enough).map_or(usize::MAX, |index| index + 1);
            candidates.truncate(kept);
        }

        let weight =
            |c: &Candidate| f64::from(((c.0 - top) / temperature.max(f32::MIN_POSITIVE)).exp());
        let mut point = self.random.f64() * candidates.iter().map(weight).sum::<f64>();
        let reached = |candidate: &&Candidate| {
            point -= weight(candidate);
            point < 0.0
        };
        candidates.iter().find(reached).unwrap_or(&candidates[0]).1
    }
}

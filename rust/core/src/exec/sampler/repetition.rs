//! The stages that remember the reply so far: the penalties on tokens, and DRY's on sequences.

use std::collections::{HashMap, VecDeque};

use super::{Candidate, Sampling};

/// How often each token occurs among the latest.
#[derive(Default)]
pub struct Penalties {
    history: VecDeque<u32>,
    pub counts: HashMap<u32, u32>,
}

impl Penalties {
    pub fn accept(&mut self, token: u32, options: &Sampling) {
        self.history.push_back(token);
        *self.counts.entry(token).or_default() += 1;
        if self.history.len() > options.repeat_last_n
            && let Some(oldest) = self.history.pop_front()
            && let Some(count) = self.counts.remove(&oldest).filter(|&count| count > 1)
        {
            self.counts.insert(oldest, count - 1);
        }
    }

    pub fn apply(&self, (logit, token): Candidate, options: &Sampling) -> f32 {
        let Some(&count) = self.counts.get(&token) else { return logit };
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = *options;
        let logit = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
        logit - presence_penalty - frequency_penalty * count as f32
    }
}

/// "Don't repeat yourself": penalises a token that would lengthen a repeat of earlier text.
#[derive(Default)]
pub struct Dry {
    /// The latest token first, each with whether its own text holds a breaker.
    history: VecDeque<(u32, bool)>,
    /// The end of the text, where a breaker may have begun.
    tail: Vec<u8>,
    /// No repeat reaches back over a breaker.
    since_breaker: usize,
    /// For each token that is penalised, the longest repeat that it would lengthen.
    pub repeats: HashMap<u32, usize>,
}

impl Dry {
    pub fn accept(&mut self, token: u32, text: &[u8], options: &Sampling) {
        let breakers = || options.dry_sequence_breakers.iter().map(String::as_bytes);
        let holds = |text: &[u8], breaker: &[u8]| {
            !breaker.is_empty() && text.windows(breaker.len()).any(|window| window == breaker)
        };
        let start = self.tail.len();
        self.tail.extend(text);
        let breaks = breakers().any(|breaker| {
            holds(&self.tail[(start + 1).saturating_sub(breaker.len().max(1))..], breaker)
        });
        let longest = breakers().map(<[u8]>::len).max().unwrap_or(0);
        self.tail.drain(..self.tail.len().saturating_sub(longest));

        self.since_breaker = if breaks { 0 } else { self.since_breaker + 1 };
        self.history.push_front((token, breaks && breakers().any(|breaker| holds(text, breaker))));
        self.history.truncate(options.dry_penalty_last_n);
    }

    /// Brings `repeats` up to date, in time linear in the history (the Z algorithm).
    pub fn find_repeats(&mut self, options: &Sampling) {
        self.repeats.clear();
        let (history, allowed) = (self.history.make_contiguous(), options.dry_allowed_length);
        if self.since_breaker < allowed || history.len() <= allowed {
            return;
        }
        // `matched[back]` counts the latest tokens that also came `back` tokens earlier. The match
        // that reaches furthest into the past is the one from `start` to `end`.
        let mut matched = vec![0; history.len()];
        let (mut start, mut end) = (0, 0);
        for back in 1..history.len() {
            let known = if back < end { matched[back - start].min(end - back) } else { 0 };
            let pairs = history[known..].iter().zip(&history[back + known..]);
            matched[back] = known + pairs.take_while(|(a, b)| a.0 == b.0).count();
            if back + matched[back] > end {
                (start, end) = (back, back + matched[back]);
            }
            let (length, (next, is_breaker)) =
                (matched[back].min(self.since_breaker), history[back - 1]);
            if length >= allowed && !is_breaker {
                let longest = self.repeats.entry(next).or_default();
                *longest = length.max(*longest);
            }
        }
    }

    pub fn apply(&self, (logit, token): Candidate, options: &Sampling) -> f32 {
        let Some(&length) = self.repeats.get(&token) else { return logit };
        let excess = (length - options.dry_allowed_length) as f32;
        // It stays a number, since a grammar may allow no other token.
        (logit - options.dry_multiplier * options.dry_base.powf(excess)).max(f32::MIN)
    }
}

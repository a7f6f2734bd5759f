//! Which answers are worth a place in the tables.
//!
//! Adding an answer and removing it again costs as much as a few misses. That is wasted on a class
//! that is made, used once and dropped, and in full tables it also evicts another answer. So where
//! that seems to happen a table is *wary*: it takes an answer only once the same site has asked the
//! same *question* before.
//!
//! Only a few thousand questions are remembered, so that looking them up stays cheap. A program may
//! go through many more before it repeats one. So a small sample of questions is remembered for far
//! longer, and each of those that comes again lets in the answers that it stands for.
//!
//! A question is remembered as a hash, and not by the VM's words. All that a mistake can do is to
//! cache an answer a little early or late.

use super::selector_table::SelectorTable;
use crate::id::SiteId;
use crate::stubs::key::Keys;
use crate::util::digest::Digest;

/// A table with this many answers is wary. A selector seldom has so many live classes, and a
/// collector may not report the dead ones for a long time.
const WARY_ANSWERS: usize = 2048;
/// So is one that has lost this many answers with their keys.
const WARY_DEATHS: usize = 256;

/// The number of recent questions that are remembered, and of sampled ones.
const REMEMBERED: usize = 4096;
/// One question in this many is sampled. The sample then spans twice as many answers as the tables
/// hold by default.
const SAMPLE_RATE: usize = 128;
/// The answers that a sampled question lets in when it comes again. It is twice as many as it
/// stands for, since sampled questions that share a bucket push each other out.
const CREDIT: usize = 2 * SAMPLE_RATE;
/// One new question in this many is let in all the same. So any answer that goes on being asked for
/// is cached in the end, and a collection always has some keys by which to show that they die.
const LUCKY_RATE: u32 = 128;
/// A site that has been turned away this many times in a row stops asking at every miss.
const MOST_REFUSALS: u8 = 16;
/// It then asks at one miss in this many, chosen as if at random so as not to fall in step with a
/// loop.
const ASKING_RATE: usize = 8;

/// Whether a table that is not full has reason to be wary.
#[inline]
pub fn is_wary(table: &SelectorTable) -> bool {
    table.for_lookups.len() >= WARY_ANSWERS || table.deaths >= WARY_DEATHS
}

/// How many of one site's questions in a row have been turned away.
///
/// To ask the tables takes the family's lock, which is a good part of a miss. So a site that is
/// always turned away mostly stops asking, until an answer is found or wanted again.
#[derive(Clone, Copy, Default)]
pub struct Refusals(u8);

impl Refusals {
    /// Whether the site is to ask about `key`. `serial` differs from one of its misses to the next.
    #[inline]
    pub fn should_ask(self, key: Keys, serial: u64) -> bool {
        self.0 < MOST_REFUSALS
            || is_sampled(key)
            || Digest::default().with(serial).bucket(ASKING_RATE) == 0
    }

    /// Notes the tables' reply.
    #[inline]
    pub fn note(&mut self, is_refused: bool) {
        self.0 = if is_refused { self.0.saturating_add(1) } else { 0 };
    }
}

/// What one family's wary tables remember of the questions that they have turned away.
pub struct Admission {
    recent: Questions,
    sampled: Questions,
    /// The number of answers that the sample has shown to be worth letting in.
    credit: usize,
    /// The number of new questions since one was let in by luck.
    unlucky: u32,
    /// How often a key with each hash has died. An allocator gives a dead class's address to the
    /// next class, whose questions must not seem old.
    lives: [u8; REMEMBERED],
    /// The number of collections that have given keys other meanings, for the same reason.
    collections: u64,
}

/// Some questions, each of which has pushed out any other with the same bucket.
struct Questions([u16; REMEMBERED]);

impl Questions {
    /// Remembers a question. Returns whether it was remembered already.
    #[inline]
    fn replace(&mut self, question: Digest) -> bool {
        let tag = question.tag();
        std::mem::replace(&mut self.0[question.bucket(REMEMBERED)], tag) == tag
    }
}

impl Default for Admission {
    fn default() -> Admission {
        Admission {
            recent: Questions([0; REMEMBERED]),
            sampled: Questions([0; REMEMBERED]),
            credit: 0,
            unlucky: 0,
            lives: [0; REMEMBERED],
            collections: 0,
        }
    }
}

impl Admission {
    /// Whether a wary table is to take the answer that `site` lacks.
    #[inline]
    pub fn admits(&mut self, site: Option<SiteId>, selector: u64, key: Keys) -> bool {
        let question = self.digest(site, selector, key);
        if self.recent.replace(question) {
            return true;
        }
        if is_sampled(key) && self.sampled.replace(question) {
            self.credit = self.credit.saturating_add(CREDIT);
        }
        if self.credit > 0 {
            self.credit -= 1;
            return true;
        }
        self.unlucky = (self.unlucky + 1) % LUCKY_RATE;
        self.unlucky == 0
    }

    #[inline]
    fn digest(&self, site: Option<SiteId>, selector: u64, key: Keys) -> Digest {
        let lives = [key.first, key.second].map(|word| self.lives[life_of(word)]);
        let era = self.collections << 16 | u64::from(u16::from_le_bytes(lives));
        // A site has one selector, so it stands for that too.
        let asker = site.map_or(selector, u64::from);
        Digest::default().with(asker ^ era << 32).with(key.first).with(key.second)
    }

    /// Makes the questions about `key` seem new.
    pub fn note_death(&mut self, key: u64) {
        let lives = &mut self.lives[life_of(key)];
        *lives = lives.wrapping_add(1);
    }

    /// Makes all questions seem new.
    pub fn note_collection(&mut self) {
        self.collections += 1;
    }
}

/// Whether the questions about `key` are in the sample.
#[inline]
fn is_sampled(key: Keys) -> bool {
    usize::from(Digest::default().with(key.second).with(key.first).tag()) % SAMPLE_RATE == 0
}

/// The index of the counter of a key's deaths.
#[inline]
fn life_of(key: u64) -> usize {
    Digest::default().with(key).bucket(REMEMBERED)
}

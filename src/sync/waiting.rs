//! Things that wait for a grace period, and may stop waiting before it is over.

use std::collections::VecDeque;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::clock::Tick;
use crate::util::shrink::{shrink_map, shrink_queue};

/// A map whose entries leave in the order that they came. So reclaiming an old epoch passes nothing
/// newer, however much of that there is.
pub struct Waiting<K, V> {
    entries: FxHashMap<K, WaitingEntry<V>>,
    /// A ticket for each insertion, the oldest first. A ticket is *void* once its entry has been
    /// removed or replaced. Void ones are dropped as they come to the front, or when the
    /// queue is full.
    queue: VecDeque<(K, u64)>,
    next_ticket: u64,
}

struct WaitingEntry<V> {
    since: Tick,
    ticket: u64,
    value: V,
}

impl<K, V> Default for Waiting<K, V> {
    fn default() -> Self {
        Waiting { entries: FxHashMap::default(), queue: VecDeque::new(), next_ticket: 0 }
    }
}

impl<K: Copy + Eq + Hash, V> Waiting<K, V> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Starts the wait of `key`, or starts it again. `since` is no earlier than any before it.
    pub fn insert(&mut self, key: K, since: Tick, value: V) {
        // The queue grows only for entries, and not to make room for void tickets.
        let is_full = self.queue.len() == self.queue.capacity();
        let void_tickets = self.queue.len() - self.entries.len();
        if is_full && void_tickets > self.queue.len() / 4 {
            self.drop_void_tickets();
        }
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        self.entries.insert(key, WaitingEntry { since, ticket, value });
        self.queue.push_back((key, ticket));
    }

    #[cold]
    fn drop_void_tickets(&mut self) {
        for _ in 0..self.queue.len() {
            let (key, ticket) = self.queue.pop_front().expect("a ticket for each turn");
            if self.entry_of(key, ticket).is_some() {
                self.queue.push_back((key, ticket));
            }
        }
    }

    /// `None` if the ticket is void.
    fn entry_of(&self, key: K, ticket: u64) -> Option<&WaitingEntry<V>> {
        self.entries.get(&key).filter(|entry| entry.ticket == ticket)
    }

    pub fn remove(&mut self, key: K) -> Option<V> {
        self.entries.remove(&key).map(|entry| entry.value)
    }

    /// Takes out what has waited since `epoch`, and shows each to `take`.
    pub fn take_due(&mut self, epoch: Tick, mut take: impl FnMut(K, V)) {
        while let Some(&(key, ticket)) = self.queue.front() {
            match self.entry_of(key, ticket) {
                Some(entry) if entry.since > epoch => break,
                Some(_) => take(key, self.remove(key).expect("the entry that was just found")),
                None => {}
            }
            self.queue.pop_front();
        }
        shrink_map(&mut self.entries);
        shrink_queue(&mut self.queue);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::sync::Clock;
    use crate::util::shrink::room_for;

    #[test]
    fn it_agrees_with_a_map_and_keeps_few_void_tickets() {
        let mut random = fastrand::Rng::with_seed(3);
        let clock = Clock::new();
        let mut epochs = vec![Tick::default()];
        let mut waiting = Waiting::default();
        let mut model = BTreeMap::new();
        for step in 0..20_000 {
            let key = random.u8(..40);
            match random.u16(..400) {
                0 => {
                    let epoch = epochs[epochs.len().saturating_sub(random.usize(1..8))];
                    let mut due = BTreeMap::new();
                    waiting.take_due(epoch, |key, value| assert!(due.insert(key, value).is_none()));
                    let expected = model.extract_if(.., |_, &mut (since, _)| since <= epoch);
                    assert_eq!(due, expected.map(|(key, (_, value))| (key, value)).collect());
                }
                1..40 => epochs.push(clock.end_tick(|| Ok(())).unwrap()),
                40..150 => {
                    assert_eq!(waiting.remove(key), model.remove(&key).map(|(_, value)| value))
                }
                _ => {
                    waiting.insert(key, clock.now(), step);
                    model.insert(key, (clock.now(), step));
                }
            }
            assert!(waiting.queue.len() <= room_for(40) + 1);
        }
    }
}

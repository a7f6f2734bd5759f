//! Giving back the room that a peak left in a collection, with enough kept that churn costs
//! nothing.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// The capacity to keep for `len` items. Asking a hash table to shrink to this costs nothing if it
/// is already that small.
pub fn room_for(len: usize) -> usize {
    2 * len + 16
}

pub fn shrink_map<K: Eq + std::hash::Hash, V>(map: &mut FxHashMap<K, V>) {
    map.shrink_to(room_for(map.len()));
}

pub fn shrink_list<T>(list: &mut Vec<T>) {
    if list.capacity() > 2 * room_for(list.len()) {
        list.shrink_to(list.len());
    }
}

pub fn shrink_queue<T>(queue: &mut VecDeque<T>) {
    if queue.capacity() > 2 * room_for(queue.len()) {
        queue.shrink_to(queue.len());
    }
}

/// Drops the unused items at the end of a list that is indexed by id.
pub fn trim<T>(list: &mut Vec<T>, is_unused: impl Fn(&T) -> bool) {
    let last_used = list.iter().rposition(|item| !is_unused(item));
    list.truncate(last_used.map_or(0, |last| last + 1));
    shrink_list(list);
}

//! Giving back the room that a peak left in a collection, with enough kept that churn costs nothing.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// The capacity to keep for `len` items. A hash table that is already as small takes no time over it.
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
        let mut larger = std::mem::take(queue);
        while let Some(item) = larger.pop_front() {
            queue.push_back(item);
        }
    }
}

/// Drops the unused end of a list by id.
pub fn trim<T>(list: &mut Vec<T>, is_unused: impl Fn(&T) -> bool) {
    list.truncate(list.iter().rposition(|it| !is_unused(it)).map_or(0, |last| last + 1));
    shrink_list(list);
}

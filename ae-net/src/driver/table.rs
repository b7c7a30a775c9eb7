//! Tables whose keys are never reused, and are invalid in any other table.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::mem;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering};

/// The index of a value. It is reused once the value has been removed.
pub(crate) type Slot = u32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    /// It counts from 1 in each table, so it is the same in every run of a program.
    serial: NonZeroU64,
    pub(crate) slot: Slot,
    table_id: u32,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.serial.hash(hasher);
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serial.fmt(f)
    }
}

pub(super) struct Table<T> {
    slots: Vec<Option<(NonZeroU64, T)>>,
    vacant: Vec<Slot>,
    next_serial: NonZeroU64,
    id: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { slots: Vec::new(), vacant: Vec::new(), next_serial: NonZeroU64::MIN, id }
    }
}

impl<T> Table<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub(super) fn insert(&mut self, value: T) -> Key {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            let slot = self.slots.len();
            grow_to_index(&mut self.slots, slot);
            slot as Slot
        });
        let serial = self.next_serial;
        self.next_serial = serial.saturating_add(1);
        self.slots[slot as usize] = Some((serial, value));
        Key { serial, slot, table_id: self.id }
    }

    pub(super) fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        self.vacant.push(key.slot);
        self.slots[key.slot as usize].take().map(|(_, value)| value)
    }

    #[inline]
    pub(super) fn get(&self, key: Key) -> Option<&T> {
        let (serial, value) = self.slots.get(key.slot as usize)?.as_ref()?;
        (*serial == key.serial && key.table_id == self.id).then_some(value)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let (serial, value) = self.slots.get_mut(key.slot as usize)?.as_mut()?;
        (*serial == key.serial && key.table_id == self.id).then_some(value)
    }

    #[inline]
    pub(super) fn get_key(&self, slot: Slot) -> Option<Key> {
        let &(serial, _) = self.slots.get(slot as usize)?.as_ref()?;
        Some(Key { serial, slot, table_id: self.id })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().zip(0..).filter_map(|(entry, slot)| {
            let (serial, value) = entry.as_ref()?;
            Some((Key { serial: *serial, slot, table_id: self.id }, value))
        })
    }

    pub(super) fn collect_keys(&self) -> Vec<Key> {
        self.iter().map(|(key, _)| key).collect()
    }
}

/// Optional values by index. It grows only to the highest index that has been written, so a feature that a
/// program does not use costs its connections nothing.
#[derive(Default)]
pub(super) struct SideTable<T>(Vec<T>);

impl<T: Default> SideTable<T> {
    #[inline]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        self.0.get(index as usize)
    }

    #[inline]
    pub(super) fn get_or_default(&mut self, index: u32) -> &mut T {
        if self.0.len() <= index as usize {
            grow_to_index(&mut self.0, index as usize);
        }
        &mut self.0[index as usize]
    }

    #[inline]
    pub(super) fn take(&mut self, index: u32) -> T {
        self.0.get_mut(index as usize).map(mem::take).unwrap_or_default()
    }
}

fn grow_to_index<T: Default>(vec: &mut Vec<T>, index: usize) {
    if index >= vec.capacity() {
        // Not doubled, since unused slots would increase the memory per idle connection.
        vec.reserve_exact(index + 1 - vec.len() + index / 16);
    }
    vec.resize_with(index + 1, T::default);
}

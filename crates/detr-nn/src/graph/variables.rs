//! One gradient slot for each variable, which all ops of a backward pass share.

use super::slot::Slot;
use candle_core::{Tensor, TensorId};
use std::cell::RefCell;
use std::collections::HashMap;

thread_local! {
    static SLOTS: RefCell<Option<HashMap<TensorId, (Tensor, Slot)>>> = const { RefCell::new(None) };
}

/// Runs `body`, and returns the variables that [`get_slot`] was called for meanwhile, with their slots.
pub fn collect_slots<T>(body: impl FnOnce() -> T) -> (T, impl Iterator<Item = (Tensor, Slot)>) {
    let outer_slots = SLOTS.replace(Some(HashMap::new()));
    (body(), SLOTS.replace(outer_slots).unwrap_or_default().into_values())
}

/// Returns the slot of `tensor`, if it is a variable and [`collect_slots`] is running.
pub fn get_slot(tensor: &Tensor) -> Option<Slot> {
    SLOTS.with_borrow_mut(|slots| {
        let entry = slots.as_mut().filter(|_| tensor.is_variable())?.entry(tensor.id());
        Some(entry.or_insert_with(|| (tensor.clone(), Slot::default())).1.clone())
    })
}

//! One optimised op in the graph.

use super::slot::Slot;
use super::variables;
use candle_core::{Result, Tensor, bail};
use detr_kernels::runtime::lock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// Takes the slot of the output's gradient, and a slot for each tracked input.
pub type Backward = Box<dyn FnOnce(Slot, Vec<Option<Slot>>) -> Result<()> + Send>;

/// Recomputes a checkpointed segment, and saves the backward passes of its nodes again.
pub type Restore = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// A dependency on the token of an optimised op, or on any other tensor.
#[derive(Clone)]
pub struct Edge {
    pub tensor: Tensor,
    pub slot: Slot,
    pub producer: Weak<Node>,
    pub is_token: bool,
}

impl Edge {
    /// An edge to a tensor that no optimised op produced.
    pub fn new(tensor: Tensor, is_token: bool) -> Self {
        Self { tensor, slot: Slot::default(), producer: Weak::new(), is_token }
    }

    /// Returns the gradient that candle receives for this edge.
    pub fn take_gradient(&self) -> Result<Option<Tensor>> {
        if self.is_token {
            return Ok(Some(self.tensor.detach()));
        } else if variables::get_slot(&self.tensor).is_some() {
            return Ok(None);
        }
        self.slot.take_gradient_of(&self.tensor).map(Some)
    }
}

pub struct Node {
    /// Increases with the time of creation.
    pub id: u64,
    /// One for each input, if that is tracked.
    pub edges: Vec<Option<Edge>>,
    /// Where the output's gradient accumulates.
    pub slot: Slot,
    state: Mutex<Option<State>>,
}

enum State {
    Saved(Backward),
    /// The activations were dropped for gradient checkpointing.
    Discarded(Restore),
}

impl Node {
    pub fn new(edges: Vec<Option<Edge>>) -> Arc<Self> {
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Arc::new(Self { id, edges, slot: Slot::default(), state: Mutex::default() })
    }

    /// Returns a lower bound for the ids of all later nodes.
    pub fn get_next_id() -> u64 {
        NEXT_ID.load(Relaxed)
    }

    pub fn save_backward(&self, backward: Backward) {
        *lock(&self.state) = Some(State::Saved(backward));
    }

    pub fn discard_backward(&self, restore: Restore) {
        *lock(&self.state) = Some(State::Discarded(restore));
    }

    pub fn take_backward(&self) -> Result<Backward> {
        let state = lock(&self.state).take();
        match state {
            Some(State::Saved(backward)) => Ok(backward),
            Some(State::Discarded(restore)) => restore().and_then(|()| self.take_backward()),
            None => bail!(
                "a graph allows one backward pass: add the losses first, or run the model again"
            ),
        }
    }

    pub fn run_backward(&self) -> Result<()> {
        let get_slot =
            |edge: &Edge| variables::get_slot(&edge.tensor).unwrap_or_else(|| edge.slot.clone());
        let slots = self.edges.iter().map(|edge| edge.as_ref().map(get_slot)).collect();
        self.take_backward()?(self.slot.clone(), slots)
    }
}

//! The linear sum assignment problem (the paper's Eq. 1), solved by the Hungarian algorithm.

use crate::error::Error;
use detr_core::{Assignment, Pair};
use ndarray::ArrayView2;
use pathfinding::kuhn_munkres::kuhn_munkres;
use pathfinding::matrix::Matrix;

/// Returns the one-to-one assignment with the minimum total cost, like SciPy's `linear_sum_assignment`.
///
/// `costs` is `[objects, queries]`, and must be finite. The result has `min(objects, queries)` pairs,
/// by ascending object index.
#[doc(alias = "linear_sum_assignment")]
pub fn assign(costs: ArrayView2<f32>) -> Result<Assignment, Error> {
    // Non-negative floats are ordered like their bit patterns, with infinity and NaN last.
    let max_magnitude =
        f32::from_bits(costs.fold(0, |max_bits, cost| cost.abs().to_bits().max(max_bits)));
    if !max_magnitude.is_finite() {
        // The solver may not terminate on such costs.
        let non_finite = costs.indexed_iter().find(|(_, cost)| !cost.is_finite());
        let (object, query) = non_finite.map_or((0, 0), |(index, _)| index);
        return Err(Error::NotFinite { object, query });
    }
    if costs.is_empty() {
        return Ok(Vec::new());
    }

    // The solver maximises, needs totally ordered weights, and needs rows <= columns. The
    // costs are therefore negated, converted to fixed point and, if necessary, transposed.
    let is_transposed = costs.nrows() > costs.ncols();
    let costs = if is_transposed { costs.t() } else { costs.view() };
    let costs = costs.as_standard_layout();
    let max_weight = (1i64 << 50).min(i64::MAX / 4 / costs.ncols() as i64);
    let scale = -max_weight as f64 / f64::from(max_magnitude.max(f32::MIN_POSITIVE));
    let weights = costs
        .as_slice()
        .unwrap_or_default()
        .iter()
        .map(|&cost| round_to_integer(f64::from(cost) * scale));
    let weights = Matrix::from_vec(costs.nrows(), costs.ncols(), weights.collect());
    let (_, columns) = kuhn_munkres(&weights.map_err(|error| Error::Mismatch(error.to_string()))?);

    let make_pair = |(row, column)| match is_transposed {
        true => Pair { query: row, object: column },
        false => Pair { query: column, object: row },
    };
    let mut pairs: Assignment = columns.into_iter().enumerate().map(make_pair).collect();
    pairs.sort_unstable_by_key(|pair| pair.object);
    Ok(pairs)
}

/// Rounds a `value` of magnitude below 2^51. Unlike a cast, the addition is vectorised.
#[inline]
fn round_to_integer(value: f64) -> i64 {
    const ROUNDING_OFFSET: f64 = (3u64 << 51) as f64;
    (value + ROUNDING_OFFSET).to_bits().wrapping_sub(ROUNDING_OFFSET.to_bits()).cast_signed()
}

//! The focal and dice losses: one pass to sum over each mask, and one for its gradient.

use super::buffer::allocate_uninit;
use super::simd::{LANES, exp, load, splat, store, vector_offsets, vectorise};
use crate::descriptors::MaskLoss;
use crate::error::{Result, check_length, count_rows};
use detr_core::Scoring;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rayon::prelude::*;

/// The pixels that are summed in f32 before their sum joins an f64 total.
const PIXELS_PER_SUM: usize = 256 * LANES;

/// Two sums over one mask's pixels, of which its loss is a function.
pub type MaskSums = [f32; 2];

impl MaskLoss {
    /// Returns the loss of each mask of `pixel_count` pixels, and its sums for
    /// [`MaskLoss::backward`].
    pub fn forward(
        self,
        logits: &[f32],
        targets: &[f32],
        pixel_count: usize,
    ) -> Result<(Vec<f32>, Vec<MaskSums>)> {
        let mask_count = count_rows("logits", logits.len(), pixel_count)?;
        check_length("targets", targets.len(), &[mask_count, pixel_count])?;
        Ok(match self {
            Self::Focal => compute_losses::<Focal>(logits, targets, pixel_count),
            Self::Dice => compute_losses::<Dice>(logits, targets, pixel_count),
        })
    }

    /// Returns the gradient of `logits`, given `dy`, which is the gradient of each mask's loss.
    pub fn backward(
        self,
        logits: &[f32],
        targets: &[f32],
        sums: &[MaskSums],
        dy: &[f32],
    ) -> Result<Vec<f32>> {
        let pixel_count = count_rows("logits", logits.len(), sums.len())?;
        check_length("targets", targets.len(), &[sums.len(), pixel_count])?;
        check_length("dy", dy.len(), &[sums.len()])?;
        Ok(match self {
            Self::Focal => compute_gradients::<Focal>(logits, targets, sums, dy),
            Self::Dice => compute_gradients::<Dice>(logits, targets, sums, dy),
        })
    }
}

trait Formula {
    /// Returns each pixel's contribution to the two sums.
    fn compute_terms<S: Simd>(logit: f32x16<S>, target: f32x16<S>) -> [f32x16<S>; 2];

    fn compute_loss(sums: MaskSums, pixel_count: f32) -> f32;

    /// Returns the derivative of the mask's loss by each logit.
    fn compute_derivative<S: Simd>(
        logit: f32x16<S>,
        target: f32x16<S>,
        sums: MaskSums,
        pixel_count: f32,
    ) -> f32x16<S>;
}

fn compute_losses<F: Formula>(
    logits: &[f32],
    targets: &[f32],
    pixel_count: usize,
) -> (Vec<f32>, Vec<MaskSums>) {
    let masks = logits.par_chunks(pixel_count).zip(targets.par_chunks(pixel_count));
    let sums: Vec<_> = masks.map(|(logits, targets)| sum_terms::<F>(logits, targets)).collect();
    (sums.iter().map(|&sums| F::compute_loss(sums, pixel_count as f32)).collect(), sums)
}

fn compute_gradients<F: Formula>(
    logits: &[f32],
    targets: &[f32],
    sums: &[MaskSums],
    dy: &[f32],
) -> Vec<f32> {
    let (pixel_count, mut dx) = (logits.len() / sums.len(), allocate_uninit(logits.len()));
    let inputs = logits.par_chunks(pixel_count).zip(targets.par_chunks(pixel_count));
    let masks = (dx.par_chunks_mut(pixel_count), inputs, sums, dy);
    masks.into_par_iter().for_each(|(dx, (logits, targets), &sums, &dy)| {
        vectorise!(simd => for offset in vector_offsets(pixel_count) {
            let (logit, target) = (load(simd, logits, offset), load(simd, targets, offset));
            store(F::compute_derivative(logit, target, sums, pixel_count as f32) * dy, dx, offset);
        })
    });
    dx
}

fn sum_terms<F: Formula>(logits: &[f32], targets: &[f32]) -> MaskSums {
    let sum_chunk = |(logits, targets): (&[f32], &[f32])| {
        vectorise!(simd => {
            let mut sums = [splat(simd, 0.0); 2];
            for offset in vector_offsets(logits.len()) {
                let (logit, target) = (load(simd, logits, offset), load(simd, targets, offset));
                let mut terms = F::compute_terms(logit, target);
                if offset + LANES > logits.len() {
                    let tail_length = logits.len() - offset;
                    terms.iter_mut().for_each(|term| term.as_mut_slice()[tail_length..].fill(0.0));
                }
                sums = [sums[0] + terms[0], sums[1] + terms[1]];
            }
            [sums[0].reduce_sum(), sums[1].reduce_sum()]
        })
    };
    let sums = logits.chunks(PIXELS_PER_SUM).zip(targets.chunks(PIXELS_PER_SUM)).map(sum_chunk);
    let totals = sums.fold([0.0; 2], |[a, b], [c, d]| [a + f64::from(c), b + f64::from(d)]);
    totals.map(|total| total as f32)
}

/// Returns the sigmoid of `x`, and the `exp(-|x|)` that it is computed from.
#[inline(always)]
fn compute_sigmoid<S: Simd>(x: f32x16<S>) -> (f32x16<S>, f32x16<S>) {
    // Past 24 the sigmoid is constant in f32, and smaller exponentials would cube to subnormals.
    let (exponential, one) = (exp(splat(x.simd, -24.0).max(-x.abs())), splat(x.simd, 1.0));
    (x.simd_lt(0.0).select(exponential, one) / (one + exponential), exponential)
}

struct Focal;

impl Focal {
    /// Returns the probability `p`, the cross-entropy, `1 - p_t` and `alpha_t` (Lin et al. 2017).
    #[inline(always)]
    fn compute_factors<S: Simd>(logit: f32x16<S>, target: f32x16<S>) -> [f32x16<S>; 4] {
        let (probability, exponential) = compute_sigmoid(logit);
        // ln(1 + s) is twice the inverse hyperbolic tangent of s / (2 + s).
        let z = exponential / (exponential + 2.0);
        let mut series = splat(logit.simd, 2.0 / 13.0);
        for denominator in [11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
            series = series.mul_add(z * z, 2.0 / denominator);
        }
        let cross_entropy = series.mul_add(z, logit.max(0.0) - logit * target);
        let error = probability.mul_add(target.mul_add(-2.0, 1.0), target);
        let alpha = Scoring::FOCAL_ALPHA;
        [probability, cross_entropy, error, target.mul_add(2.0 * alpha - 1.0, 1.0 - alpha)]
    }
}

impl Formula for Focal {
    #[inline(always)]
    fn compute_terms<S: Simd>(logit: f32x16<S>, target: f32x16<S>) -> [f32x16<S>; 2] {
        let [_, cross_entropy, error, alpha] = Self::compute_factors(logit, target);
        [alpha * cross_entropy * error * error, splat(logit.simd, 0.0)]
    }

    fn compute_loss([sum, _]: MaskSums, pixel_count: f32) -> f32 {
        sum / pixel_count
    }

    #[inline(always)]
    fn compute_derivative<S: Simd>(
        logit: f32x16<S>,
        target: f32x16<S>,
        _: MaskSums,
        pixel_count: f32,
    ) -> f32x16<S> {
        let [probability, cross_entropy, error, alpha] = Self::compute_factors(logit, target);
        let d_error = target.mul_add(-2.0, 1.0) * (probability - probability * probability);
        let sum = (probability - target) * error + cross_entropy * d_error * 2.0;
        alpha * error * sum * pixel_count.recip()
    }
}

struct Dice;

impl Formula for Dice {
    #[inline(always)]
    fn compute_terms<S: Simd>(logit: f32x16<S>, target: f32x16<S>) -> [f32x16<S>; 2] {
        let (probability, _) = compute_sigmoid(logit);
        [probability * target, probability + target]
    }

    fn compute_loss([intersection, total]: MaskSums, _: f32) -> f32 {
        1.0 - (2.0 * intersection + 1.0) / (total + 1.0)
    }

    #[inline(always)]
    fn compute_derivative<S: Simd>(
        logit: f32x16<S>,
        target: f32x16<S>,
        [intersection, total]: MaskSums,
        _: f32,
    ) -> f32x16<S> {
        let (probability, _) = compute_sigmoid(logit);
        let d_probability = target
            .mul_add(-2.0 / (total + 1.0), (2.0 * intersection + 1.0) / (total + 1.0).powi(2));
        d_probability * (probability - probability * probability)
    }
}

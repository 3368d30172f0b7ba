use super::*;
use detr_core::Seed;
use rand::{Rng, RngExt};
use statrs::distribution::Normal;

const TRUE_DIFFERENCE: f64 = -2.0;

fn build_sample(values: &[f64]) -> Sample {
    (0..).zip(values.iter().copied()).collect()
}

fn assert_interval(actual: Difference, change: f64, margin: f64, test: Test) {
    assert!((actual.change.unwrap() - change).abs() < 1e-9, "{actual:?}");
    assert!((actual.margin.unwrap() - margin).abs() < 1e-5, "{actual:?}, expected {margin}");
    assert_eq!(actual.test, Some(test));
}

#[test]
fn t_quantiles_match_reference_values() {
    // From `scipy.stats.t.ppf`, at 0.975 and 0.9825.
    for (degrees_of_freedom, expected) in [
        (1.0, [12.706_205, 18.170_807]),
        (2.0, [4.302_653, 5.203_877]),
        (3.0, [3.182_446, 3.670_003]),
        (4.0, [2.776_445, 3.135_475]),
        (7.0, [2.364_624, 2.608_296]),
    ] {
        for (confidence, expected) in [CONFIDENCE, CANDIDATE_CONFIDENCE].into_iter().zip(expected) {
            let actual = compute_t_margin(1.0, degrees_of_freedom, confidence);
            assert!((actual - expected).abs() < 1e-5, "{degrees_of_freedom}: {actual}");
        }
    }
}

#[test]
fn correlated_samples_are_paired() {
    // The differences 1, 2 and 3 have variance 1, and 2 degrees of freedom.
    let actual = build_sample(&[11.0, 22.0, 33.0]).compare_with(&build_sample(&[10.0, 20.0, 30.0]));
    assert_interval(actual, 2.0, 5.203_877 / 3f64.sqrt(), Test::PairedT);
}

#[test]
fn anticorrelated_samples_get_welchs_interval() {
    // Two samples of size 3 and variance 1 have 4 degrees of freedom.
    let actual = build_sample(&[7.0, 6.0, 5.0]).compare_with(&build_sample(&[1.0, 2.0, 3.0]));
    assert_interval(actual, 4.0, 3.135_475 * (2.0f64 / 3.0).sqrt(), Test::WelchT);
}

#[test]
fn samples_with_different_seeds_are_not_paired() {
    let baseline = build_sample(&[1.0, 2.0, 3.0]);
    let other_seeds = Sample { seeds: vec![0, 1, 3], values: vec![5.0, 6.0, 7.0] };
    let margin = 2.776_445 * (2.0f64 / 3.0).sqrt();
    assert_interval(other_seeds.compare_with(&baseline), 4.0, margin, Test::WelchT);
    // With zero variance in one sample, the other's 2 degrees of freedom remain.
    let actual = build_sample(&[5.0, 5.0]).compare_with(&baseline);
    assert_interval(actual, 3.0, 4.302_653 / 3f64.sqrt(), Test::WelchT);
}

#[test]
fn constant_samples_have_zero_margin_and_single_values_have_none() {
    let zeros = build_sample(&[0.0, 0.0]);
    assert_interval(zeros.compare_with(&zeros), 0.0, 0.0, Test::PairedT);
    let actual = build_sample(&[1.0]).compare_with(&zeros);
    assert_eq!((actual.change, actual.margin, actual.test), (Some(1.0), None, None));
    assert_eq!(Sample::default().compare_with(&zeros).change, None);
}

/// A bivariate normal distribution of the scores of the baseline and a row with one seed.
#[derive(Clone, Copy, Debug)]
struct Population {
    correlation: f64,
    /// The row's standard deviation. The baseline's is 1.
    deviation: f64,
}

impl Population {
    /// Draws seeds until `should_stop` accepts their count and interval, from `min_seed_count` on.
    fn simulate_study(
        self,
        rng: &mut impl Rng,
        min_seed_count: usize,
        should_stop: &impl Fn(usize, f64) -> bool,
    ) -> Difference {
        let (mut baseline, mut row) = (Sample::default(), Sample::default());
        loop {
            let [shared, independent] =
                [(); 2].map(|()| Normal::standard().inverse_cdf(rng.random()));
            let noise =
                self.correlation * shared + (1.0 - self.correlation.powi(2)).sqrt() * independent;
            let values = [shared, TRUE_DIFFERENCE + self.deviation * noise];
            for (sample, value) in [&mut baseline, &mut row].into_iter().zip(values) {
                sample.seeds.push(sample.seeds.len() as u64);
                sample.values.push(value);
            }
            if row.seeds.len() >= min_seed_count {
                let difference = row.compare_with(&baseline);
                if should_stop(row.seeds.len(), difference.margin.unwrap()) {
                    return difference;
                }
            }
        }
    }

    /// Asserts that 93% to 97% of simulated intervals contain [`TRUE_DIFFERENCE`], and returns
    /// their mean half-width.
    fn assert_coverage(self, min_seed_count: usize, stop: impl Fn(usize, f64) -> bool) -> f64 {
        // The standard error of the coverage is then at most 0.15%.
        const TRIAL_COUNT: usize = 30_000;
        let (mut rng, mut covered_count, mut margin_sum) = (Seed(0).create_rng(), 0, 0.0);
        for _ in 0..TRIAL_COUNT {
            let Difference { change, margin, .. } =
                self.simulate_study(&mut rng, min_seed_count, &stop);
            covered_count += u32::from(change.map(|x| (x - TRUE_DIFFERENCE).abs()) <= margin);
            margin_sum += margin.unwrap();
        }
        let [coverage, mean_margin] =
            [covered_count.into(), margin_sum].map(|sum: f64| sum / TRIAL_COUNT as f64);
        let summary =
            format!("{self:?}, {min_seed_count} seeds: {coverage:.4}, ± {mean_margin:.2}");
        println!("{summary}");
        assert!((0.93..=0.97).contains(&coverage), "{summary}");
        mean_margin
    }
}

#[test]
fn intervals_cover_true_difference_at_fixed_seed_counts() {
    for seed_count in [3, 4, 8] {
        for correlation in [0.0, 0.5, 0.9] {
            for deviation in [1.0, 3.0] {
                let population = Population { correlation, deviation };
                let mean_margin = population.assert_coverage(seed_count, |_, _| true);
                assert!(seed_count < 4 || deviation > 1.0 || mean_margin < 2.2, "{mean_margin}");
            }
        }
    }
}

#[test]
fn intervals_cover_true_difference_after_stopping_on_width() {
    // The coverage is lowest for a half-width near 0.7 deviations of the differences, as here.
    for (correlation, deviation, max_margin) in [(0.0, 1.0, 1.0), (0.0, 3.0, 2.2), (0.9, 1.0, 0.3)]
    {
        let should_stop = |seed_count, margin| margin < max_margin || seed_count == 10;
        Population { correlation, deviation }
            .assert_coverage(MIN_SEQUENTIAL_SEED_COUNT, should_stop);
    }
}
